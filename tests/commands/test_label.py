"""Tests for `cowa label` and `questions.html`. They share one browser and one set of adaptations."""

import json
import re
import shlex
import shutil
import subprocess
import threading
from contextlib import chdir
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import CLASSES, build_command, flatten_domain, read_csv, require_program, write_domain

import cowa_plugin
from cowa_plugin.cli import main, run_adapt_command
from cowa_plugin.commands.label import LabelCommand
from cowa_plugin.commands.queries import compute_image_id
from cowa_plugin.files import decode_cell

CLASS_NAMES = ["=1+1", "</script><b>x", 'a, "b"; c', "N/A"]
CLASS_TEXTS = [*CLASS_NAMES[:3], "N/A (output 3)"]
IMAGE_DIRECTORY = "=<b>$(x) 'y"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def project_template(model_directory, tmp_path_factory):
    """Return a directory with a closed-set and an open-set adaptation of one model, and the true labels."""
    root = tmp_path_factory.mktemp("label")
    write_domain(root / "week", CLASSES, count=25, brightness=0.9)
    for path in root.glob("week/*/*.png"):
        Image.open(path).resize((36, 18)).save(path)
    true_names = flatten_domain(root / "week", root / "project" / IMAGE_DIRECTORY)
    with chdir(root / "project"):
        cowa_plugin.save_model(cowa_plugin.load_model(model_directory)[0], CLASS_NAMES, "model")
        flags = ["--model", "model", "--images", IMAGE_DIRECTORY, "--epochs", "1", "--device", "cpu"]
        assert main(["adapt", *flags, "--out", "out"]) == 0
        assert main(["adapt", *flags, "--out", "open", "--setting", "oda"]) == 0
    true_labels = {f"{IMAGE_DIRECTORY}/{name}": CLASSES.index(value) for name, value in true_names.items()}
    return root / "project", true_labels


@pytest.fixture
def true_labels(project_template, tmp_path):
    """Copy the project to `tmp_path`, and return the true label of each image path."""
    shutil.copytree(project_template[0], tmp_path, dirs_exist_ok=True)
    return project_template[1]


@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a URL or a file in a new tab. A script error fails the test."""
    context = browser.new_context(viewport={"width": 640, "height": 600}, has_touch=True)
    context.set_default_timeout(60_000)
    errors = []
    context.on("weberror", lambda error: errors.append(error.error))

    def open_tab(location):
        page = context.new_page()
        page.goto(location.as_uri() if isinstance(location, Path) else location)
        return page

    yield open_tab
    context.close()
    assert errors == []


def start_server(directory):
    return LabelCommand(output_directory=directory, run_command=run_adapt_command).start_server()


def read_labels(file):
    return {decode_cell(row["path"]): decode_cell(row["label"]) for row in read_csv(file)}


def read_query_paths(directory):
    return list(read_labels(directory / "questions.csv"))


def wait_for_image(page, path):
    script = "path => displayedId === current.id && !isSaving && current.path === path"
    page.wait_for_function(script, arg=path, polling=10)


def label_images(page, paths, labels):
    """Label each of `paths`, which must appear in that order, with one key press."""
    for path in paths:
        wait_for_image(page, path)
        page.keyboard.press(str(labels[path] + 1))


def download_labels(page, directory):
    """Save the page's labels to `directory`, as a browser does. Return the file and the shown arguments."""
    with page.expect_download() as download:
        page.click("#save")
    file = directory / download.value.suggested_filename
    download.value.save_as(file.with_stem(f"{file.stem} (1)") if file.exists() else file)
    arguments = shlex.split(page.inner_text("#command"))[1:]
    page.keyboard.press("Escape")
    return file, arguments


def get_output_directory(arguments):
    return Path(next(argument for argument in arguments if argument.startswith("--out="))[6:])


def test_server_keeps_every_label_through_tabs_and_restart(open_page, true_labels, tmp_path):
    paths = read_query_paths(tmp_path / "out")
    labels = dict(true_labels)
    command = build_command("label", tmp_path / "out")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
            first_tab, second_tab = open_page(url), open_page(url)
            label_images(first_tab, paths[:3], labels)
            expect(second_tab.locator("#count")).to_have_text("3 of 60 labeled")
            second_tab.locator("nav button").nth(1).click()
            labels[paths[1]] = (labels[paths[1]] + 1) % 4
            label_images(second_tab, [paths[1], paths[3]], labels)
            wait_for_image(second_tab, paths[4])
            second_tab.close()
            first_tab.reload()
            label_images(first_tab, [paths[4]], labels)
            wait_for_image(first_tab, paths[5])
        finally:
            process.kill()
    first_tab.keyboard.press("1")
    expect(first_tab.locator("#error")).to_contain_text("The server has stopped")
    assert first_tab.inner_text("#position") == "6 / 60", "an unsaved label must not advance"
    assert read_labels(tmp_path / "out/labels.csv") == {path: CLASS_TEXTS[labels[path]] for path in paths[:5]}

    random_order = json.loads((tmp_path / "out/questions.json").read_text())["random_order"]
    skipped_paths = [path for path in random_order if path in paths[20:]][:2]
    with start_server(tmp_path / "out") as (session, url):
        page = first_tab
        page.goto(url)
        for path in paths[5:]:
            wait_for_image(page, path)
            if "Enough labels" in page.inner_text("#hint"):
                break
            page.keyboard.press("s" if path in skipped_paths else str(labels[path] + 1))
        labeled_paths = [entry for entry in paths[: paths.index(path)] if entry not in skipped_paths]
        page.click("#adapt")
        expect(page.locator("#progress")).to_be_visible()
        session.run_next_adaptation()
        expect(page.locator("#dialog")).to_contain_text("95% confidence interval")
        expect(page.locator("#adapt")).to_be_disabled()
        with page.expect_download() as download:
            page.click("text=predictions.csv")
        predictions = read_labels(download.value.path())
        assert page.locator("body b:text-is('x')").count() == 0
        page.goto(f"{url}report")
        assert "95% confidence interval" in page.inner_text("header")
    assert predictions == read_labels(tmp_path / "out/rounds/2/predictions.csv")
    assert [predictions[path] for path in labeled_paths] == [
        CLASS_NAMES[labels[path]] for path in labeled_paths
    ]
    adaptation = json.loads((tmp_path / "out/rounds/2/adaptation.json").read_text())
    assert adaptation["answers"] == len(labeled_paths)
    assert 10 <= adaptation["verdict"]["answers"] <= 14, "the page must ask for no more labels than needed"

    with start_server(tmp_path / "out/rounds/2") as (session, _):
        state = session.get_state()
    assert [item["path"] for item in state["items"][: len(labeled_paths)]] == labeled_paths
    assert len(state["items"]) == len(labeled_paths) + 60
    assert not state["hasNewLabels"]


def send_request(url, method="GET", body=None, **headers):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc)
    headers["Content-Type"] = "application/json"
    connection.request(method, parts.path, body and json.dumps(body), headers)
    with connection.getresponse() as response:
        status = response.status
    connection.close()
    return status


def test_server_accepts_only_own_page_and_own_images(true_labels, tmp_path):
    image_id = compute_image_id(read_query_paths(tmp_path / "out")[0])
    Image.new("RGB", (4, 4)).save(tmp_path / "private.png")
    with start_server(tmp_path / "out") as (_, url):
        origin = url.rsplit("/", 2)[0]
        assert origin.startswith("http://127.0.0.1:")
        label_url = f"{url}labels/{image_id}"
        assert send_request(f"{url}images/{image_id}") == 200
        for path in (compute_image_id("private.png"), "private.png", "../private.png", "..%2Fprivate.png"):
            assert send_request(f"{url}images/{path}") == 404
        for path in ("/", "/state", f"/{'0' * 32}/state", f"/images/{image_id}"):
            assert send_request(origin + path) == 404
        assert send_request(url, Host="other.invalid") == 400
        for other_origin in ("http://other.invalid", "null"):
            assert send_request(label_url, "PUT", {"label": 0}, Origin=other_origin) == 403
            assert send_request(f"{url}adapt", "POST", Origin=other_origin) == 403
        for body in ({"label": 4}, {"label": -1}, {"label": True}, {"label": "0"}, [0]):
            assert send_request(label_url, "PUT", body) == 400
        assert not (tmp_path / "out/labels.csv").exists()
        assert send_request(label_url, "PUT", {"label": 0}, Origin=origin) == 200
    assert list(read_csv(tmp_path / "out/labels.csv")[0].values()) == [
        f"./{read_query_paths(tmp_path / 'out')[0]}",
        "'=1+1",
    ]


def test_session_preserves_external_edits_and_survives_failed_adaptation(true_labels, tmp_path):
    paths, file = read_query_paths(tmp_path / "open"), tmp_path / "open/labels.csv"
    with start_server(tmp_path / "open") as (session, _):
        session.set_label(paths[0], 0)
        file.write_text(f"\ufeffPath;Label\r\n{paths[0]};'=1+1\r\n{paths[1]};Unknown\r\n", encoding="utf-8")
        session.set_label(paths[2], 3)
        assert list(read_labels(file).values()) == ["=1+1", "unknown", CLASS_TEXTS[3]]

        (tmp_path / "model").rename(tmp_path / "moved")
        session.request_adaptation()
        session.run_next_adaptation()
        assert "model" in session.get_state()["error"]
        (tmp_path / "moved").rename(tmp_path / "model")
        session.request_adaptation()
        thread = threading.Thread(target=session.run_next_adaptation)
        thread.start()
        session.set_label(paths[0], None)
        thread.join()
        assert session.get_state()["error"] == ""
        assert read_labels(session.latest_round.directory / "predictions.csv")[paths[1]] == "unknown"
        assert list(read_labels(file)) == paths[1:3]

        file.write_text(f"path,label,note\n{paths[0]},unknown,blurred\n")
        with pytest.raises(cowa_plugin.CowaError, match="only the columns path and label"):
            session.set_label(paths[2], 0)
        assert "blurred" in file.read_text()


def test_session_adapts_when_every_sample_is_labeled(run_cli, tmp_path):
    np.savez("head.npz", weight=np.eye(2), bias=np.zeros(2), classes=["a", "b"])
    np.save("target.npy", np.eye(2))
    assert run_cli("adapt", "--model", "head.npz", "--images", "target.npy", "--out", "out")[0] == 0
    with start_server(tmp_path / "out") as (session, _):
        for path in ("0", "1"):
            session.set_label(path, 1)
        session.request_adaptation()
        session.run_next_adaptation()
        assert session.get_state()["error"] == ""
    assert read_labels(tmp_path / "out/rounds/2/predictions.csv") == {"0": "b", "1": "b"}


def test_label_command_names_cause_of_each_error(run_cli, true_labels, tmp_path):
    assert "not the --out of a finished" in run_cli("label", "model")[2]
    assert "--port must be from 0 to 65535, got -1" in run_cli("label", "out", "--port=-1")[2]
    with start_server(tmp_path / "out") as (_, url):
        assert "another cowa label command" in run_cli("label", "out")[2]
        assert "already in use" in run_cli("label", "open", "--port", urlsplit(url).port)[2]
    Path(IMAGE_DIRECTORY).rename("moved")
    assert "if files have moved, repeat the cowa adapt command" in run_cli("label", "out")[2]
    Path("out/questions.json").unlink()
    assert "questions.json is missing; repeat" in run_cli("label", "out")[2]


def test_standalone_page_command_works_for_each_download(open_page, run_cli, true_labels, tmp_path):
    paths = read_query_paths(tmp_path / "out")
    labels = {path: index % 4 for index, path in enumerate(paths)}
    page = open_page(tmp_path / "out/questions.html")
    assert page.locator("#classes span").all_text_contents() == CLASS_TEXTS
    missing_count = int(re.search(r"at least (\d+) more labels", page.inner_text("#hint"))[1])
    label_images(page, paths[:4], labels)
    assert f"at least {missing_count - 4} more labels" in page.inner_text("#hint")
    first_file, first_arguments = download_labels(page, tmp_path)
    assert download_labels(page, tmp_path) == (first_file, first_arguments), "equal labels, equal file name"
    assert run_cli(*first_arguments)[0] == run_cli(*first_arguments)[0] == 0

    page.keyboard.press("ArrowLeft")
    labels[paths[3]] = 0
    label_images(page, paths[3:5], labels)
    _, arguments = download_labels(page, tmp_path)
    exit_code, _, stderr = run_cli(*arguments)
    assert exit_code == 0, stderr
    predictions = read_labels(get_output_directory(arguments) / "predictions.csv")
    assert [predictions[path] for path in paths[:5]] == [CLASS_NAMES[labels[path]] for path in paths[:5]]

    page.goto((get_output_directory(arguments).resolve() / "questions.html").as_uri())
    assert page.inner_text("#count") == "5 of 65 labeled"
    page.locator("nav button").first.click()
    label_images(page, paths[:1], {paths[0]: 2})
    _, arguments = download_labels(page, tmp_path)
    assert run_cli(*arguments)[0] == 0
    predictions = read_labels(get_output_directory(arguments) / "predictions.csv")
    assert [predictions[path] for path in paths[:2]] == [CLASS_NAMES[2], CLASS_NAMES[1]]


def test_standalone_page_shares_labels_between_tabs_but_not_settings(open_page, true_labels, tmp_path):
    paths = read_query_paths(tmp_path / "out")
    open_set_page = open_page(tmp_path / "open/questions.html")
    wait_for_image(open_set_page, read_query_paths(tmp_path / "open")[0])
    open_set_page.keyboard.press("0")
    first_tab, second_tab = (open_page(tmp_path / "out/questions.html") for _ in range(2))
    assert first_tab.inner_text("#count") == "0 of 60 labeled"
    label_images(first_tab, paths[:3], true_labels)
    second_tab.locator("nav button").nth(3).click()
    label_images(second_tab, paths[3:4], true_labels)
    expect(first_tab.locator("#count")).to_have_text("4 of 60 labeled")
    # The storage format of version 0.2.
    script = "pairs => localStorage.setItem(job.download.legacyStorageKey, JSON.stringify(pairs))"
    first_tab.evaluate(script, [[paths[4], CLASS_NAMES[1]], [paths[5], "unknown"]])
    first_tab.reload()
    expected = {path: CLASS_TEXTS[true_labels[path]] for path in paths[:4]} | {paths[4]: CLASS_NAMES[1]}
    assert read_labels(download_labels(first_tab, tmp_path)[0]) == expected
    assert list(read_labels(download_labels(open_set_page, tmp_path)[0]).values()) == ["unknown"]


def test_page_ignores_double_click_and_held_key_and_undoes_actions(open_page, true_labels, tmp_path):
    paths = read_query_paths(tmp_path / "out")
    page = open_page(tmp_path / "out/questions.html")
    wait_for_image(page, paths[0])
    button = page.locator("#classes button").first
    button.click()
    wait_for_image(page, paths[1])
    button.dispatch_event("click", {"detail": 2})  # The second click, after the next image has loaded.
    for _ in range(3):  # All but the first are auto-repeats.
        page.keyboard.down("2")
        wait_for_image(page, paths[2])
    page.keyboard.up("2")
    assert page.locator("nav .labeled").all_text_contents() == CLASS_TEXTS[:2]
    page.wait_for_function("() => performance.now() - lastClickTime > MIN_CLICK_INTERVAL", polling=10)
    button.dblclick()
    wait_for_image(page, paths[3])
    page.keyboard.press("s")
    assert page.locator("nav button").all_text_contents()[2:5] == [CLASS_TEXTS[0], "skipped", "5"]
    for _ in range(2):
        page.keyboard.press("z")
    wait_for_image(page, paths[2])
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Delete")
    assert page.locator("nav button").all_text_contents()[:4] == [CLASS_TEXTS[0], "2", "3", "4"]


COVERED_ELEMENTS_SCRIPT = """
[...document.querySelectorAll("header button, aside button, #image")].filter(element => {
  const {left, right, top, bottom} = element.getBoundingClientRect();
  const points = [top + 3, bottom - 3].map(y => document.elementFromPoint((left + right) / 2, y));
  return !element.hidden && !points.every(hit => element.contains(hit));
}).map(element => element.outerHTML.slice(0, 80))"""


@pytest.mark.parametrize("size", [(1280, 800), (390, 720)], ids=str)
def test_page_covers_no_control_or_image_and_accepts_touch(open_page, true_labels, tmp_path, size):
    paths = read_query_paths(tmp_path / "open")
    page = open_page("about:blank")
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.goto((tmp_path / "open/questions.html").as_uri())
    wait_for_image(page, paths[0])
    page.mouse.wheel(0, 500)
    assert page.evaluate(COVERED_ELEMENTS_SCRIPT) == []
    assert page.evaluate("[document.documentElement.scrollWidth, document.body.scrollHeight]") == list(size)
    box = page.locator("#image").bounding_box()
    assert box["width"] == pytest.approx(2 * box["height"], abs=1)
    assert box["width"] > 0.65 * size[0]
    page.tap("#zoom-in")
    assert page.locator("#image").bounding_box()["width"] == pytest.approx(2 * box["width"], abs=1)
    page.tap("#unknown")
    assert page.locator("nav .labeled").all_text_contents() == ["unknown"]


def test_page_searches_thousand_classes_of_embeddings(open_page, run_cli, tmp_path):
    generator = np.random.default_rng(0)
    classes = [*(f"class {index}" for index in range(997)), "king crab", "crab cake", "Crâb"]
    np.savez("head.npz", weight=generator.normal(size=(1000, 8)), bias=np.zeros(1000), classes=classes)
    np.save("target.npy", generator.normal(size=(12, 8)))
    assert run_cli("adapt", "--model", "head.npz", "--images", "target.npy", "--out", "out")[0] == 0
    page = open_page(tmp_path / "out/questions.html")
    candidates = page.locator("#classes span").all_text_contents()
    assert len(candidates) == 5
    page.keyboard.press("2")
    page.keyboard.type("/class")
    assert page.inner_text("#classes p") == "947 more classes match."
    page.fill("#search", "crab")
    assert page.locator("#classes span").all_text_contents() == ["Crâb", "crab cake", "king crab"]
    page.keyboard.press("Enter")
    page.keyboard.type("/crab")
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    labels = read_labels(download_labels(page, tmp_path)[0])
    assert list(labels.values()) == [candidates[1], "Crâb", "crab cake"]
