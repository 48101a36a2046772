"""--help gives the default of each flag, and lists only the flags that its command uses."""

import argparse
import re
from dataclasses import fields

import pytest

from minibert import LightConfig
from minibert.cli.parser import EXAMPLES, build_parser
from minibert.options import BaselineOptions, TrainingOptions

(COMMANDS,) = [action.choices for action in build_parser()._actions if isinstance(action.choices, dict)]
PREDICTION_COMMANDS = ["predict", "answer", "score", "next-sentence", "fill-mask", "embed", "tag"]


def get_listed_help(command):
    """Map the name of each optional flag that --help lists to its text."""
    parser = COMMANDS[command]
    required_groups = [group for group in parser._mutually_exclusive_groups if group.required]
    alternatives = [action for group in required_groups for action in group._group_actions]
    return {
        action.dest: action.help
        for action in parser._actions
        if action.option_strings and not action.required and action not in alternatives
        if action.dest != "help" and action.help != argparse.SUPPRESS
    }


@pytest.mark.parametrize("command", EXAMPLES)
def test_every_optional_flag_states_one_default(command):
    assert [name for name, text in get_listed_help(command).items() if text.count("(default: ") != 1] == []


@pytest.mark.parametrize(
    ("name", "default"),
    [("warmup", TrainingOptions.warmup), ("lr", "automatic"), ("quiet", "off"), ("calibrate", "on")],
)
def test_default_is_value_switch_or_automatic(name, default):
    assert get_listed_help("train")[name].endswith(f"(default: {default})")


def test_stated_baseline_defaults_match_config():
    help_texts = get_listed_help("train")
    for name in {field.name for field in fields(BaselineOptions)} & {field.name for field in fields(LightConfig)}:
        expected = re.sub(r"[() ]", "", str(getattr(LightConfig, name))).replace("True", "on")
        assert expected in help_texts[name].partition("(default: ")[2]


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        *((command, flag) for command in PREDICTION_COMMANDS for flag in ("--label-column", "--missing-label")),
        *((command, "--pair-column") for command in ("fill-mask", "embed", "tag", "audit")),
        ("distill", "--freeze-layers"),
        ("distill", "--vectors"),
        ("pretrain", "--head-lr"),
        ("pretrain", "--report-texts"),
        ("compare", "--distributed"),
    ],
)
def test_help_omits_flag_that_only_other_commands_use(command, flag):
    assert flag not in COMMANDS[command].format_help()
    assert flag in COMMANDS["train"].format_help()
