"""Prints docs/handlers.md from the handler table: `python docs/generate_handlers.py > docs/handlers.md`."""

import inspect
import itertools
import sys

from hostbridge.app.host import Host
from hostbridge.config import Config, FeaturesConfig
from hostbridge.config.sources import Loaded
from hostbridge_protocol.schemas import parameters, signature_text
from hostbridge_protocol.views.table import summary

everything = Config(
    features=dict.fromkeys(FeaturesConfig.model_fields, True),
    mcp={"server": {"url": "http://localhost", "oauth": True}},
)
host = Host(Loaded(everything, []))
AUDIENCES = {"anyone": "", "cells": "Not for a Run.", "top": "Not for a sub-agent.", "person": "For the person only."}


def module_of(entry):
    return entry.function.__module__


print("# Built-in handlers\n")
print("Generated from the table by `docs/generate_handlers.py`. `host.describe` gives the full schemas,")
print("and [configuration](configuration.md#features) says when each [family](glossary.md#family) is there.")
print("A [Run](glossary.md#run) is one execution of untrusted code, in a [guest](glossary.md#guest) of its own.")
for module, entries in itertools.groupby(sorted(host.table.built_in.values(), key=module_of), module_of):
    print(f"\n## {module.rpartition('.')[2].capitalize()}\n\n{inspect.getdoc(sys.modules[module])}\n")
    print("| Call | Effect | What it does |\n|---|---|---|")
    for entry in sorted(entries, key=lambda entry: entry.name):
        facts = entry.describe()
        notes = [summary(facts), AUDIENCES[entry.audience]]
        if fields := parameters(facts["output_schema"]):
            notes.append(f"Reply: {', '.join(f'`{field.name}`' for field in fields)}.")
        call = signature_text(entry.name, facts).replace("|", r"\|")
        print(f"| `{call}` | {entry.effect} | {' '.join(filter(None, notes))} |")
