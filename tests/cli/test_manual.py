"""The manual's examples run, and the commands, flags, keys and files that it names exist."""

import json
import re
import shlex
import shutil
import subprocess
import tomllib
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest
import typer
from support.plants import create_lab_table, inject_fault, simulate_plant, train_model
from support.servers import find_executable
from support.sites import DaemonFixture, make_live_data

from softsense.cli import create_app
from softsense.config import read_config
from softsense.config.types import ConfigTable
from softsense.monitor.persistence import save

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
COMMANDS = typer.main.get_command(create_app()).commands
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def list_code_blocks(page, *languages):
    return [
        code
        for language, code in FENCED_BLOCK.findall(PAGES[page].read_text("utf-8"))
        if language in languages
    ]


def read_prose(page):
    return FENCED_BLOCK.sub("", PAGES[page].read_text("utf-8"))


def list_code_spans(page):
    return re.findall(r"`([^`]+)`", read_prose(page))


def list_invocations(page, program):
    """Return the arguments of each command line on `page` that runs `program`."""
    lines = "".join(list_code_blocks(page, "sh", "")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


def parametrize_pages(find_examples, *arguments):
    """Parametrize a test over the pages for which `find_examples(page, *arguments)` is not empty."""
    return pytest.mark.parametrize("page", [page for page in PAGES if find_examples(page, *arguments)])


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A directory with every file that the examples assume, and a monitor that has run."""
    directory, (readings, purity) = (
        tmp_path_factory.mktemp("manual"),
        simulate_plant(2000, seed=2, tag_count=6),
    )
    readings.index = purity.index = pd.date_range("2025-03-02", periods=2000, freq="min", name="time")
    history, live, labs = readings[:1500], readings[1500:], create_lab_table(purity, every=10)
    inject_fault(history, slice(360, 841), ["TI-105", "TI-106"], offset=3).to_csv(directory / "history.csv")
    inject_fault(live[:60], slice(None), ["TI-101"], offset=4).to_csv(directory / "leak.csv")
    labs.to_csv(directory / "labs.csv")
    for name in "march.csv", "last-week.csv":
        live.to_csv(directory / name)
    save(train_model(history[:700], labs=labs[:70]), directory / "column.model")
    readings.to_csv(directory / "readings.csv")
    site = DaemonFixture(directory, "column.model")
    site.write_config(labs={"type": "file", "path": "labs.csv"})
    site.run_until_idle()
    return directory


@parametrize_pages(list_invocations, "softsense")
def test_the_commands_run_in_the_order_shown(page, request, command, tmp_path, monkeypatch):
    if page == "first-monitor":  # which starts from exports alone
        for export in request.getfixturevalue("demo")[0].glob("*.csv"):
            shutil.copy(export, tmp_path)
        (tmp_path / "plant.toml").write_text(*list_code_blocks(page, "toml"))
    else:
        shutil.copytree(request.getfixturevalue("examples"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for arguments in list_invocations(page, "softsense"):
        exit_code, output = command(*arguments, *["--until-idle"] * (arguments[0] == "run"))
        assert exit_code == 0, (arguments, output)
        for flag, name in pairwise(arguments):
            if flag in ("-o", "--report", "--events"):
                assert Path(name).stat().st_size


@parametrize_pages(list_code_blocks, "toml")
def test_the_config_examples_are_valid(page, tmp_path):
    """Each fragment is completed with the required keys that it omits."""
    required = {"name": '"column"', "model": '"column.model"', "readings": '{ type = "file", path = "r" }'}
    for example in list_code_blocks(page, "toml"):
        if re.match(r"readings|labs|\[monitors\.", example):
            example = f"[[monitors]]\n{example}"
        elif "[[monitors]]" not in example:
            example += "[[monitors]]\n"
        present_keys = tomllib.loads(example)["monitors"][0]
        present_keys = {*present_keys, *["name"] * ("assets" in present_keys)}
        missing_lines = "".join(
            f"{key} = {value}\n" for key, value in required.items() if key not in present_keys
        )
        path = tmp_path / "plant.toml"
        path.write_text(example.replace("[[monitors]]\n", f"[[monitors]]\n{missing_lines}", 1), "utf-8")
        assert read_config(path).monitors


@parametrize_pages(list_code_blocks, "python")
def test_the_python_examples_run(page, demo, tmp_path, monkeypatch):
    shutil.copytree(demo[0], tmp_path / demo[0].name)
    pd.concat(simulate_plant(200), axis=1).to_csv(tmp_path / "history.csv", index=False)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in list_code_blocks(page, "python"):
        exec(example, namespace)
    assert "model" in namespace


@parametrize_pages(list_invocations, "curl")
def test_the_curl_examples_succeed(page, site):
    site.append_csv(make_live_data(100, fault=slice(50, 100))[0])
    site.write_config(top={"web": {"listen": "127.0.0.1:0"}})
    with site.run_in_thread():
        site.wait_for_rows(100)
        alarm = site.list_events(change="raised")[0].id
        for arguments in list_invocations(page, "curl"):
            arguments = [re.sub(r'(?<="alarm": ")\w+', alarm, argument) for argument in arguments]
            arguments = [argument.replace("http://127.0.0.1:8050", site.url) for argument in arguments]
            assert all(argument.startswith(site.url) for argument in arguments if "://" in argument)
            assert json.loads(subprocess.check_output([find_executable("curl"), "--fail", *arguments]))


@parametrize_pages(list_invocations, "openssl")
def test_the_openssl_examples_create_certificates(page, tmp_path):
    for arguments in list_invocations(page, "openssl"):
        subprocess.run(
            [find_executable("openssl"), *arguments], cwd=tmp_path, capture_output=True, check=True
        )
        assert "BEGIN CERTIFICATE" in (tmp_path / arguments[arguments.index("-out") + 1]).read_text()


def load_dask_commands():
    from distributed.cli import dask_scheduler, dask_worker

    return {"scheduler": dask_scheduler.main, "worker": dask_worker.main}


@parametrize_pages(list_invocations, "dask")
def test_dask_accepts_the_flags(page):
    for name, *arguments in list_invocations(page, "dask"):
        assert (
            not load_dask_commands()[name].make_context(name, arguments).params["preload_argv"]
        )  # where unknown flags go


@parametrize_pages(list_code_blocks, "sh")
def test_the_shell_examples_parse(page):
    script = "".join(list_code_blocks(page, "sh"))
    assert subprocess.run([find_executable("sh"), "-n"], input=script, text=True, check=False).returncode == 0


@parametrize_pages(list_code_spans)
def test_the_commands_flags_and_files_in_the_text_exist(page):
    for span in list_code_spans(page):
        # "softsense model 1" is the first line of a model file.
        if match := re.match(r"softsense (?!model )([a-z][a-z-]*)", span):
            assert set(re.findall(r"--[a-z-]+", span)) <= collect_flags(COMMANDS[match[1]]), span
        elif match := re.match(r"--[a-z-]+", span):
            assert match[0] in collect_flags(
                *COMMANDS.values(), *(load_dask_commands().values() if list_invocations(page, "dask") else [])
            )
    for path in re.findall(
        r"(?<![\w/])(?:benchmarks|deploy|\.ci)/[\w/-]+(?:\.\w+)?", PAGES[page].read_text("utf-8")
    ):
        assert (ROOT / path).exists()


def collect_flags(*commands):
    options = [option for command in commands for option in command.params]
    return {"--help", *(flag for option in options for flag in (*option.opts, *option.secondary_opts))}


def test_every_command_flag_and_key_is_in_the_manual():
    def collect_keys(table):
        return {
            *table.model_fields,
            *(key for subclass in table.__subclasses__() for key in collect_keys(subclass)),
        }

    code = [
        text for page in PAGES for text in (*list_code_spans(page), *list_code_blocks(page, "sh", "toml", ""))
    ]
    documented = {word.replace("--no-", "--") for word in re.findall(r"[\w-]+", " ".join(code))}
    options = {
        flag.replace("--no-", "--") for flag in collect_flags(*COMMANDS.values()) if flag.startswith("--")
    }
    assert {*COMMANDS, *collect_keys(ConfigTable), *options} - documented == set()


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(target.stem), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
