# %% summary statistics
import statistics

data = [n * 37 % 101 for n in range(300)]
assert 49 < statistics.mean(data) < 51
print(statistics.median(data), round(statistics.stdev(data), 6), statistics.quantiles(data))
# %% regression
from statistics import correlation, linear_regression

xs = list(range(50))
ys = [3 * x + 2 for x in xs]
assert round(linear_regression(xs, ys).slope, 9) == 3 and round(correlation(xs, ys), 9) == 1
# %% money
from decimal import ROUND_HALF_UP, Decimal

total = sum(Decimal("19.99") * n for n in range(20)) * Decimal("1.075")
assert total.quantize(Decimal("0.01"), ROUND_HALF_UP) == Decimal("4082.96")
# %% fractions
from fractions import Fraction

assert sum(Fraction(1, n * (n + 1)) for n in range(1, 100)) == Fraction(99, 100)
# %% great circle
from math import asin, cos, radians, sin, sqrt

a, b, c, d = map(radians, (48.85, 2.35, 51.51, -0.13))
km = 2 * 6371 * asin(sqrt(sin((c - a) / 2) ** 2 + cos(a) * cos(c) * sin((d - b) / 2) ** 2))
assert 340 < km < 350
# %% big integers
import math

assert sum(map(int, str(math.factorial(100)))) == 648
print(pow(7, 10**20, 10**9 + 7), math.comb(60, 30))
# %% monte carlo
import random

generator = random.Random(1)
inside = sum(generator.random() ** 2 + generator.random() ** 2 < 1 for _ in range(3000))
assert 3.0 < inside / 750 < 3.3
print(inside)
# %% shuffle
import random

deck = list(range(52))
random.shuffle(deck)
assert sorted(deck) == list(range(52))
# %% newton
x = 1.0
for _ in range(30):
    x -= (x**3 - 2 * x - 5) / (3 * x * x - 2)
assert abs(x - 2.0945514815) < 1e-9
# %% loan
balance, months = 250_000.0, 0
while balance > 0:
    balance, months = balance * (1 + 0.045 / 12) - 1500, months + 1
assert months == 263
# %% fourier
import cmath

signal = [cmath.cos(2 * cmath.pi * 3 * n / 32).real for n in range(32)]
sizes = [abs(sum(x * cmath.exp(-2j * cmath.pi * k * n / 32) for n, x in enumerate(signal))) for k in range(16)]
assert sizes.index(max(sizes)) == 3
# %% moving average
from collections import deque

window, averages = deque(maxlen=5), []
for n in range(500):
    window.append(n)
    averages.append(sum(window) / len(window))
assert averages[-1] == 497
# %% arrays
from array import array

samples = array("h", range(-500, 500))
assert sum(memoryview(samples)[500:]) == 124750
# %% bits
flags = 0b1011_0110
assert (flags.bit_count(), flags & -flags, int(f"{flags:08b}"[::-1], 2)) == (5, 2, 109)
# %% working days
from datetime import date, timedelta

days = [date(2026, 1, 1) + timedelta(n) for n in range(365)]
assert sum(day.weekday() < 5 for day in days) == 261
# %% parse dates
from datetime import datetime

moments = [datetime.strptime(f"{n:02}/03/2026 14:30", "%d/%m/%Y %H:%M") for n in range(1, 29)]
assert (moments[-1] - moments[0]).days == 27
print(moments[0].strftime("%A %d %B %Y"))
# %% offsets
from datetime import datetime, timedelta, timezone

moment = datetime.fromisoformat("2026-06-01T12:00:00+02:00").astimezone(timezone(timedelta(hours=-5)))
assert moment.isoformat() == "2026-06-01T05:00:00-05:00"
# %% calendar
import calendar

assert calendar.monthrange(2028, 2)[1] == 29
print([month for month in range(1, 13) if calendar.weekday(2026, month, 13) == calendar.FRIDAY])
# %% stopwatch
import time

began = time.perf_counter()
assert sum(range(1000)) == 499500 and time.perf_counter() >= began
# %% histogram
bins = [0] * 10
for n in range(1000):
    bins[n * n % 100 // 10] += 1
assert sum(bins) == 1000
print("\n".join("#" * (count // 10) for count in bins))
