import json
import subprocess
import sys

import pytest

from hyperpeft.cli import main


@pytest.mark.parametrize(
    "command", ["train", "evaluate", "predict", "embed", "export", "benchmark", "explain"]
)
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "hyperpeft", command, "--help"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert process.stdout.startswith(f"usage: hyperpeft {command}")
    assert "hyperpeft.cli" in process.stderr
    assert not {"torch", "timm", "numpy"} & set(process.stderr.split())


def test_each_command_accepts_the_output_of_train(data, tiny, flags, tmp_path, capsys):
    def run_command(*arguments):
        assert main([str(argument) for argument in arguments]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    options = ["--adapter", "arc", "--rank", "3", "--option", "symmetric=false", "--blocks", "2:4"]
    [trained] = run_command("train", data, "--output", tmp_path, *flags(tiny), *options, "--sites", "mlp")
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["settings"]["blocks"], result["settings"]["sites"]) == ([2, 3], ["mlp"])
    assert (result["adapter_options"]["rank"], result["adapter_options"]["symmetric"]) == (3, False)
    assert run_command("evaluate", trained["adapter"], data)[0]["accuracy"] == trained["test_accuracy"]
    assert len(run_command("predict", tmp_path, data / "images/red")) == 11
    assert (
        run_command("export", tmp_path, "--output", tmp_path / "m.safetensors")[0]["max_logit_error"] < 1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--epochs 0", "epochs='0': it must be an integer between 1 and"),
        ("--lr nan", "lr='nan'"),
        ("--img-size 5000", "between 8 and 1024"),
        ("--img-size 8", "Check --model, --img-size and --checkpoint|Change --img-size"),
        ("--model test_vt", "cannot build 'test_vt'"),
        ("--model test_vit2", "cannot build 'test_vit2'|lacks weights"),
        ("--checkpoint missing.pth", "missing.pth"),
        ("--adapter arc --hyperedges 4", "no option 'hyperedges'"),
        ("--rank 0", "rank"),
        ("--blocks 4:9", "block 6 does not exist"),
        ("--sites atn", "'atn'"),
        ("--device abacus", "cannot use device 'abacus'"),
        ("--with-val --validation-only", "only one of them"),
        ("--with-val --keep-best", "only one of them"),
        ("--keep-best --val-every 3", "Omit val_every=3"),
        ("--task regression --balance", "balance needs classes"),
        ("--task multi-label", "needs a table"),
        ("--label-column species", "label_column applies to a table"),
        ("--label-separator ;", "needs task='multi-label'"),
    ],
)
def test_invalid_argument_gives_an_error_message(data, tiny, flags, tmp_path, capsys, arguments, message):
    assert main(["train", str(data), "--output", str(tmp_path), *flags(tiny), *arguments.split()]) == 1
    error = capsys.readouterr().err
    assert error.startswith("hyperpeft train: error: ")
    assert any(part in error for part in message.split("|"))


def test_invalid_dataset_gives_an_error_message(data, tmp_path, capsys):
    for directory in (tmp_path / "missing", data / "images/red"):
        assert main(["train", str(directory), "--output", str(tmp_path / "run")]) == 1
        error = capsys.readouterr().err
        assert error.startswith("hyperpeft train: error: ")
        assert str(directory) in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--option=rank", "--sweep==1", "--row=lr=1 lr=2"])
def test_malformed_key_value_pair_is_a_usage_error(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["benchmark", "data", "--output=table", flag])
    assert "each key once" in capsys.readouterr().err
