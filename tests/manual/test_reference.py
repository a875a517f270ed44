"""The reference lists exactly the flags, config keys and metrics that exist."""

import functools
import re
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.manual import pages
from tests.support.paths import BIN, ROOT
from tests.support.wire import model_pb

CONFIGURATION = pages.read("docs/reference/configuration.md")
TORCHCTL = pages.read("docs/reference/torchctl.md")
FLAG = re.compile(r"(?<![\w-])--?[a-z][\w-]*")


@functools.cache
def help_of(program, *command):
    return subprocess.check_output([BIN / program, *command, "--help"], text=True)


def flags_of(program, *command):
    """Each flag, with the default that --help shows or None. Leaves out those that only print."""
    options = help_of(program, *command).split("OPTIONS:\n")[1].split("SUBCOMMANDS:")[0]
    flags = {}
    for entry in re.split(r"^ {1,12}(?=-)", options, flags=re.M)[1:]:
        names = re.match(r"(-[\w-]+,? +)+", entry)[0]
        default = re.search(r" \[(.*?)\] ", entry.split("\n")[0])
        if "--help" not in names and "program version" not in entry:
            flags |= dict.fromkeys(FLAG.findall(names), default and default[1])
    return flags


def commands():
    return re.findall(r"^  (\w+)  ", help_of("torchctl").split("SUBCOMMANDS:")[1], re.M)


def flags_in(text):
    return {flag for span in pages.code_spans(text) for flag in FLAG.findall(span)}


def rows_of(text, heading):
    ((_header, *rows),) = pages.tables(pages.section(text, heading))
    return rows


def first_column_flags(text, heading):
    return {flag for row in rows_of(text, heading) for flag in flags_in(row[0])}


def test_the_daemons_flags_are_listed_with_their_defaults():
    actual = flags_of("torchd")
    assert first_column_flags(CONFIGURATION, "Flags") == actual.keys() | {"--help", "--version"}
    for names, defaults, _meaning in rows_of(CONFIGURATION, "Flags"):
        for flag, default in zip(FLAG.findall(names), defaults.split(", "), strict=False):
            if actual.get(flag) is not None:
                assert actual[flag] in ([default] if default else ["0", "0 B"]), flag


def test_each_torchctl_command_is_listed_with_its_flags():
    listed = {
        span.split()[0]: flags_in(flags)
        for usage, flags, _meaning in pages.tables(TORCHCTL)[0][1:]
        for span in pages.code_spans(usage)
    }
    assert sorted(listed) == sorted(commands())
    listed["push"] = first_column_flags(TORCHCTL, "push")
    of_all = flags_in(pages.section(TORCHCTL, "Flags of every command"))
    of_changes = first_column_flags(TORCHCTL, "Flags of every change")
    assert of_all == flags_of("torchctl").keys()
    for command, own in listed.items():
        actual = flags_of("torchctl", command).keys()
        assert actual == own | of_all | (of_changes if "--message" in actual else set()), command


def test_no_page_mentions_a_flag_that_does_not_exist():
    known = {"--help", "--version", "--shape"}  # the last is perf_analyzer's
    known |= flags_of("torchd").keys()
    known |= {flag for command in commands() for flag in flags_of("torchctl", command)}
    for page in [ROOT / "README.md", ROOT / "docs/concepts.md", *ROOT.glob("docs/*/*.md")]:
        for span in pages.code_spans(pages.prose(page.read_text())):
            if span.startswith(("--", "torchd ", "torchctl ", "push ")):
                assert set(FLAG.findall(span)) <= known, (page.name, span)


def keys_of(message):
    """The dotted keys of torchd.yaml below a message. NAME stands for a map's key."""
    for field in message.fields:
        name, inner = field.name, field.message_type
        if inner and inner.GetOptions().map_entry:
            inner = inner.fields_by_name["value"].message_type
            name += ".NAME" if inner else ""
        if inner and inner.name not in ("Duration", "Sample", "Value"):
            yield from (f"{name}.{key}" for key in keys_of(inner))
        else:
            yield name


def test_the_config_keys_are_listed():
    listed = []
    for row in rows_of(CONFIGURATION, "torchd.yaml"):
        for key in pages.code_spans(row[0]):  # `a.b`, `.c` stands for a.b and a.c
            listed.append(listed[-1].rpartition(".")[0] + key if key.startswith(".") else key)
    listed.append("json")  # the field that carries the other keys as text
    assert sorted(listed) == sorted(keys_of(model_pb.ModelConfig.DESCRIPTOR))


def test_the_metrics_are_listed_with_their_types_and_labels(daemon, x):
    types, words = {}, {}
    for header, *rows in pages.tables(
        pages.section(pages.read("docs/reference/monitoring.md"), "Metrics")
    ):
        for cell, meaning in rows:
            name = cell.strip("`")
            plain = "counter" if name.endswith("_total") else "gauge"
            types[name] = "histogram" if meaning.startswith("Histogram") else plain
            words[name] = set(pages.code_spans(header[0] + meaning))

    daemon.predict("mlp", x=x)
    text = daemon.get("/metrics", daemon.metrics_address)[1]
    assert types == dict(re.findall(r"^# TYPE (\w+) (\w+)", text, re.M))
    for family in text_string_to_metric_families(text):
        name = family.name + "_total" * (family.type == "counter")
        for sample in family.samples:
            assert sample.labels.keys() - {"le"} <= words[name], name
            assert ("model" in sample.labels) == ("model" in words[name]), name
