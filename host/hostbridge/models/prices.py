"""A hosted model's price, from genai-prices."""

import time

import genai_prices

from ..records.messages import Reply

_Rates = tuple[float, float, float, float]  # for a token: plain input, output, read from a cache, written to one
_FIRST_BAND_BITS = 12


class ListPrice:
    """One calculation takes a tenth of a call's CPU time, and a call needs three. So rates are kept where they hold.

    A price may change with a prompt's length and with the time of day, so they are kept by the doubling and the minute.
    """

    def __init__(self, model: str, provider: str) -> None:
        self._model = model
        self._provider = provider
        self._minute = 0
        self._bands: dict[int, _Rates | None] = {}
        self.is_known = self._calculated(1, 1, 0, 0) is not None

    def usd(self, counts: Reply) -> float | None:
        if not self.is_known:
            return None
        inputs, outputs = counts.input_tokens or 0, counts.output_tokens or 0
        read, written = counts.cache_read_tokens, counts.cache_write_tokens
        if read + written > inputs or (rates := self._rates(max(_FIRST_BAND_BITS, inputs.bit_length()))) is None:
            return self._calculated(inputs, outputs, read, written)
        return (inputs - read - written) * rates[0] + outputs * rates[1] + read * rates[2] + written * rates[3]

    def _rates(self, bits: int) -> _Rates | None:
        """None if they differ between the band's ends."""
        if (minute := int(time.time() // 60)) != self._minute:
            self._minute, self._bands = minute, {}
        if bits not in self._bands:
            low, high = map(self._rates_at, (1 if bits == _FIRST_BAND_BITS else 1 << bits - 1, (1 << bits) - 1))
            self._bands[bits] = low if low == high else None
        return self._bands[bits]

    def _rates_at(self, inputs: int) -> _Rates | None:
        probes = (0, 0, 0), (inputs, 0, 0), (0, inputs, 0), (0, 0, inputs)
        found = [self._calculated(inputs, *probe) for probe in probes]
        plain, both, read, written = (round((usd or 0) / inputs, 15) for usd in found)
        return None if None in found else (plain, round(both - plain, 15), read, written)

    def _calculated(self, inputs: int, outputs: int, read: int, written: int) -> float | None:
        try:
            usage = genai_prices.Usage(
                input_tokens=inputs, output_tokens=outputs, cache_read_tokens=read, cache_write_tokens=written
            )
            return float(genai_prices.calc_price(usage, self._model, provider_id=self._provider).total_price)
        except (LookupError, ValueError):
            return None
