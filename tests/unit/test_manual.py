"""The manual says what the code does."""

import ast
import re
import shlex

import pytest

from dinotrain.cli.commands import COMMANDS, VISUALIZE_BATCH, command_for
from dinotrain.cli.listing import settings_page
from dinotrain.config.fields import walk
from dinotrain.config.groups import GROUPS
from dinotrain.config.schema.training import Config
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
KINDS = {command.settings for command in (*COMMANDS.values(), VISUALIZE_BATCH)}


def test_the_settings_page_is_that_of_the_dataclasses():
    assert (ROOT / "docs/reference/settings.md").read_text() == settings_page(), "run `make settings`"


def test_every_setting_is_read_somewhere():
    sources = [path for folder in ("dinotrain", "launch") for path in (ROOT / folder).rglob("*.py")]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_bytes()))]
    read = {
        node.attr.rstrip("_") for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
    }
    read |= {node.value for node in nodes if isinstance(node, ast.Constant)}  # for getattr
    keys = {key for kind in KINDS for key, _, _ in walk(kind())}
    assert not {key for key in keys if key.rpartition(".")[2] not in read}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_the_commands_in_pages_and_help_name_only_real_settings():
    text = "\n".join([*(page.read_text() for page in PAGES), *(command.help for command in COMMANDS.values())])
    lines = re.findall(r"^ *dinotrain (\w.*)$", text.replace("\\\n", ""), re.MULTILINE)
    assert len(lines) > 50
    for line in lines:
        name, *arguments = shlex.split(re.sub(r"\$\(.*?\)", "", line), comments=True)
        launched = arguments[:1] if name == "launch" and arguments[0] in COMMANDS else []
        commands = [command_for(one, arguments) for one in (name, *launched)]
        kinds = {one.settings for one in commands} | {
            Config for one in commands if one.takes_recipe or name == "import"
        }
        keys = {key for kind in kinds for key, _, _ in walk(kind())} | set(GROUPS)
        typed = {
            word.partition("=")[0]
            for word in arguments
            if "=" in word and not word.startswith(("students.", "cluster.sbatch.", "ext."))
        }
        assert typed <= keys, line
