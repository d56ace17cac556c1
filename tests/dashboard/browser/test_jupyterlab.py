"""A cell's output in a real JupyterLab, before and after the notebook is trusted."""

import json
import secrets
import sys

import nbformat
import pytest
from playwright.sync_api import expect

import gradlog
from tests.support import logs
from tests.support.browser import serving

pytestmark = pytest.mark.slow

NAME = "<img src=x onerror=alert(1)>{w}"
WHITE, DARK = "rgb(255, 255, 255)", "rgb(34, 35, 38)"
SETTINGS = {
    "themes": {"theme": "JupyterLab Dark"},
    "notification": {"fetchNews": "false", "checkForUpdates": False},
}


@pytest.fixture
def lab(tmp_path):
    """The URL of a notebook that someone else ran, in a JupyterLab with the dark theme."""
    steps = {step: {NAME: [0.5, float("nan") if step == 4 else 1.0]} for step in range(6)}
    logs.write(tmp_path / "first try", steps)
    shown = gradlog.read(tmp_path / "first try")["."]._repr_html_()
    output = nbformat.v4.new_output("display_data", {"text/html": shown})
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("run", outputs=[output])])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "shared.ipynb")

    settings = tmp_path / "settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    for name, values in SETTINGS.items():
        (settings / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
    folders = {
        name: str(tmp_path / "settings")
        for name in (
            "IPYTHONDIR",
            "JUPYTER_CONFIG_DIR",
            "JUPYTER_DATA_DIR",
            "JUPYTER_RUNTIME_DIR",
            "JUPYTERLAB_SETTINGS_DIR",
        )
    }
    token = secrets.token_hex()
    command = [
        *(
            sys.executable,
            "-m",
            "jupyterlab",
            "--no-browser",
            "--allow-root",
            "--expose-app-in-browser",
        ),
        *("--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={tmp_path}"),
        # These would ask PyPI and jupyter.org.
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with serving(command, "http", folders | {"JUPYTER_TOKEN": token}) as url:
        yield f"{url.split('?')[0]}/tree/shared.ipynb?token={token}"


def test_an_output_is_text_until_trusted_and_then_follows_the_theme(lab, page):
    def execute(command, **arguments):
        page.evaluate("(both) => void jupyterapp.commands.execute(...both)", [command, arguments])

    page.goto(lab)
    output = page.locator(".jp-OutputArea-output")
    text = output.get_by_text(f"error: nonfinite in {NAME} at step 4")
    expect(text).to_be_visible()
    expect(output).to_contain_text("Run first try: 1 finding")
    expect(output.locator("iframe, img")).to_have_count(0)

    execute("notebook:trust")
    page.get_by_role("dialog").get_by_role("button", name="Trust").click()
    frame = output.frame_locator("iframe")
    frame.locator(".finding.error > a").click()
    expect(frame.locator(".layer h2 .name")).to_have_text(NAME)
    expect(frame.locator(".story h2 .name")).to_have_text("first try")
    expect(text).to_be_hidden()
    expect(frame.locator("body")).to_have_css("background-color", DARK)

    # The notebook's theme wins over the browser's.
    page.emulate_media(color_scheme="dark")
    execute("apputils:change-theme", theme="JupyterLab Light")
    expect(frame.locator("body")).to_have_css("background-color", WHITE)
