"""The command line: parse the arguments, call the command's function in `recipes`, and print the result."""

import argparse
import ast
import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from hyperpeft import recipes
from hyperpeft.recipes.defaults import METHOD_OPTIONS, get_recipe_defaults
from hyperpeft.recipes.files import resolve_adapter_path
from hyperpeft.recipes.parsing import parse_bool
from hyperpeft.recipes.settings import TABLE_SETTINGS, Settings

_ADAPTER_HELP = "an adapter file, a run directory, or hf-hub:OWNER/REPO"
_BACKBONE_HELP = "replaces the recorded backbone: a checkpoint file, local-dir:PATH or hf-hub:OWNER/REPO"
# The title of each group of flags in --help, by the first field of `Settings` in the group.
_GROUP_TITLES = {
    "model": "backbone",
    "adapter": "adapter",
    "task": "targets and tables",
    "recipe": "training",
    "shots": "data",
    "device": "hardware",
}
# The adapter options that have a flag of their own. --option sets any other.
_ADAPTER_OPTION_HELP = {
    "rank": "width of the bottleneck",
    "hyperedges": "hyper: number of hyperedges",
    "temperature": "hyper: softmax temperature of the routing",
    "cls_update": "hyper: none or mean",
    "self_loop": "hyper: true or false",
    "scale": "hyper, token: initial value of the learned scale; lora: alpha / rank",
    "dropout": "dropout rate inside the adapter",
    "noise": "standard deviation of the noise on the adapter's update in training",
    "sharing": "arc: site, all or none",
}


def _parse_literal(text: str) -> object:
    """A number, a list or a boolean if `text` spells one, otherwise `text`."""
    is_boolean = text.lower() in ("true", "false")
    try:
        value = ast.literal_eval(text.title() if is_boolean else text)
    except SyntaxError, ValueError:
        return text
    return list(value) if isinstance(value, tuple) else value


class _KeyValueAction(argparse.Action):
    """Collect repeated KEY=VALUE arguments in a dict."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        self.store_argument(vars(namespace), str(values))

    def store_argument(self, arguments: dict[str, Any], text: str) -> None:
        self.add_pair(arguments.setdefault(self.dest, {}), text)

    def add_pair(self, pairs: dict[str, object], text: str) -> None:
        key, _, value = text.partition("=")
        key = key.replace("-", "_")
        if not key or not value or key in pairs:
            raise argparse.ArgumentError(self, f"expected {self.metavar}, each key once; got {text!r}")
        pairs[key] = self.parse_value(value)

    def parse_value(self, text: str) -> object:
        return _parse_literal(text)


class _GridAction(_KeyValueAction):
    """Collect repeated KEY=A,B arguments in a dict of lists."""

    def parse_value(self, text: str) -> object:
        return [_parse_literal(item) for item in text.split(",")]


class _RowAction(_KeyValueAction):
    """Collect repeated "KEY=A KEY=B" arguments in a list of dicts."""

    def store_argument(self, arguments: dict[str, Any], text: str) -> None:
        row: dict[str, object] = {}
        for pair in text.split():
            self.add_pair(row, pair)
        arguments.setdefault(self.dest, []).append(row)


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _describe_adapter_option(name: str) -> str:
    defaults = [
        f"{options[name]} for {adapter}".lower()
        for adapter, options in METHOD_OPTIONS.items()
        if name in options
    ]
    return _ADAPTER_OPTION_HELP[name] + (f" (default recipe: {', '.join(defaults)})" if defaults else "")


def _add_table_argument(parser: argparse._ActionsContainer, setting: Field[Any]) -> None:
    action = "append" if setting.name == "label_column" else "store"
    metavar = setting.name.rpartition("_")[2].upper()
    parser.add_argument(
        _format_flag(setting.name), action=action, metavar=metavar, help=setting.metadata["help"]
    )


def _add_settings_arguments(parser: argparse.ArgumentParser, excluded_fields: Sequence[str] = ()) -> None:
    """Add a flag for each field of `Settings`. `Settings` parses the values."""
    displayed_defaults = get_recipe_defaults("default", "arc", "vtab")
    displayed_defaults |= {"augment": "the protocol's", "lr": "the adapter's", "optimizer": "the adapter's"}
    displayed_defaults["batch_size"] = "32; 16 or 8 for a small dataset"
    displayed_defaults["adapter"] = "arc; hyper with one of its options or the paper's recipe"
    for setting in fields(Settings):
        if setting.name in _GROUP_TITLES:
            group = parser.add_argument_group(_GROUP_TITLES[setting.name])
        flag, value_parser = _format_flag(setting.name), setting.metadata["parser"]
        help_text = setting.metadata["help"]
        if setting.name == "options":
            for name in _ADAPTER_OPTION_HELP:
                group.add_argument(
                    _format_flag(name), type=_parse_literal, help=_describe_adapter_option(name)
                )
            group.add_argument(
                "--option", dest="options", action=_KeyValueAction, metavar="KEY=VALUE", help=help_text
            )
        elif value_parser is parse_bool:
            group.add_argument(flag, action="store_true", help=help_text)
        elif setting.name in TABLE_SETTINGS:
            _add_table_argument(group, setting)
        elif setting.name not in excluded_fields:
            default = displayed_defaults.get(setting.name, setting.default)
            if default is not None:
                help_text += f" (default: {default})"
            group.add_argument(flag, choices=None if callable(value_parser) else value_parser, help=help_text)


def _add_benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a directory of task directories, or one task")
    parser.add_argument("--tasks", nargs="+", help="names of task directories (default: all)")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: 0 1 2")
    parser.add_argument(
        "--sweep", action=_GridAction, metavar="KEY=A,B", help="a row for each value of a setting or option"
    )
    parser.add_argument("--row", dest="rows", action=_RowAction, metavar="'KEY=A KEY=B'", help="one row")
    parser.add_argument(
        "--tune", action=_GridAction, metavar="KEY=A,B", help="select a value per task, on validation data"
    )
    parser.add_argument("--tune-seeds", nargs="+", type=int, help="default: the same as --seeds")
    _add_settings_arguments(parser, excluded_fields=("seed", "task"))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hyperpeft", description="Adapters for frozen timm vision transformers.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, description: str, output_help: str | None = None) -> argparse.ArgumentParser:
        # With SUPPRESS, an omitted flag is not passed on, so only the functions define defaults.
        command = subparsers.add_parser(
            name,
            help=description,
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if output_help:
            command.add_argument("--output", required=name not in ("evaluate", "predict"), help=output_help)
            command.add_argument("--overwrite", action="store_true", help="replace existing output")
        if name not in ("train", "benchmark"):
            command.add_argument("--backbone", help=_BACKBONE_HELP)
        if name in ("evaluate", "predict", "embed"):
            command.add_argument("adapter", help=_ADAPTER_HELP)
            command.add_argument("--batch-size", type=int, help="images per forward pass")
            command.add_argument("--device", help="auto, cpu, cuda, cuda:1, mps")
        return command

    train = add_command("train", "Train an adapter; the same command resumes it.", "the run directory")
    train.add_argument("data", help="a CSV file, a directory per class, or VTAB-1k, NOAH or VPT lists")
    _add_settings_arguments(train)

    evaluate = add_command(
        "evaluate",
        "Evaluate an adapter on labelled images.",
        "directory for the metrics, the confusion matrix and the error sheet",
    )
    evaluate.add_argument("data", help="a dataset, in any layout that `train` reads")
    evaluate.add_argument("--split", choices=("train", "val", "test"), help="default: test")
    for setting in fields(Settings):
        if setting.name in TABLE_SETTINGS:
            _add_table_argument(evaluate, setting)

    predict = add_command(
        "predict",
        "Predict the labels or values of images.",
        "FILE.csv or FILE.jsonl (default: print JSON lines)",
    )
    predict.add_argument("images", nargs="+", help="image files or directories")
    predict.add_argument("--top-k", type=int, help="most labels per image (default: 1; multi-label: all)")
    predict.add_argument("--threshold", type=float, help="multi-label: least probability (default: 0.5)")

    embed = add_command("embed", "Write the features of images.", "NAME.npy; the paths go to NAME.index.csv")
    embed.add_argument("images", nargs="+", help="image files or directories")
    embed.add_argument("--normalize", action="store_true", help="scale each row to length 1")

    export = add_command("export", "Write a merged timm checkpoint or ONNX.", "FILE.safetensors or FILE.onnx")
    export.add_argument("adapter", help=_ADAPTER_HELP)

    benchmark = add_command(
        "benchmark", "Run a protocol over tasks, seeds and settings.", "directory for the table and the runs"
    )
    _add_benchmark_arguments(benchmark)

    explain = add_command("explain", "Plot routing and attribution figures.", "directory for the figures")
    explain.add_argument("adapters", nargs="+", help=f"{_ADAPTER_HELP}; several are plotted side by side")
    explain.add_argument("--images", nargs="+", required=True, help="image files or directories")
    return parser


def _format_result(command: str, result: Any, output: str) -> str:
    """The standard output of `command`, given the value that its function returned."""
    match command:
        case "train":
            keys = [key for key in result if key.startswith(("test_", "val_")) and "_per_" not in key]
            keys += ["overlap", "trainable_parameters", "train_seconds"]
            return json.dumps({"adapter": resolve_adapter_path(output)} | {key: result[key] for key in keys})
        case "benchmark":
            return Path(output, "results.md").read_text(encoding="utf-8")
        case "explain":
            return "\n".join(map(str, result))
        case _:
            return json.dumps(result)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    command = arguments.pop("command")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hyperpeft").setLevel(logging.INFO)  # `explain` logs which figures do not apply.
    warnings.filterwarnings("ignore", module="timm.layers.interpolate")  # Emitted whenever Swin is resized.
    try:
        if command in ("train", "benchmark"):  # Report an invalid value before the slow import of torch.
            Settings().apply_changes(arguments)
        is_main_process = os.environ.get("RANK", "0") == "0"
        streams_to_stdout = command == "predict" and "output" not in arguments and is_main_process
        result = getattr(recipes, command)(
            **arguments | ({"output": sys.stdout} if streams_to_stdout else {})
        )
        if not is_main_process:
            return 0
        if not streams_to_stdout:
            print(_format_result(command, result, arguments.get("output", "")), flush=True)
        if command in ("predict", "embed") and result["errors"]:
            raise ValueError(
                f"{result['errors']} of {result['images']} images are unreadable; their rows say why."
            )
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (FloatingPointError, ImportError, OSError, TypeError, ValueError) as error:
        print(f"hyperpeft {command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        advice = " Run the same command to resume." if command in ("train", "benchmark") else ""
        print(f"hyperpeft {command}: interrupted.{advice}", file=sys.stderr)
        return 130
    return 0
