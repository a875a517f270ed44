"""The status page, in headless Chromium."""

import json
import os
import shutil

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tests.support import text_models as tm
from tests.support.daemon import until
from tests.support.load import under_load
from tests.support.modules import Mlp, save_model
from tests.support.paths import EXAMPLE
from tests.support.programs import need
from tests.support.triton import MLP_CONFIG, save_triton

MARKUP = """<img src=x onerror="document.title='ran'"><b>&amp;"""


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    options.ignore_local_proxy_environment_variables()
    for argument in [
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1140,1080",
    ]:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(need("chromedriver"))) as driver:
        yield driver


def text_of(browser, selector):
    return browser.execute_script("return document.querySelector(arguments[0]).innerText", selector)


def rows_of(browser, selector):
    script = """return [...document.querySelectorAll(arguments[0])]
        .map(row => [...row.cells].map(cell => cell.innerText))"""
    return browser.execute_script(script, f"{selector} tr:has(td)")


def points_in(browser, plot):
    script = "return document.querySelector(arguments[0])?.points.length ?? 0"
    return browser.execute_script(script, f"#{plot} polyline")


def test_it_shows_versions_traffic_and_events_and_follows_changes(daemon, browser):
    daemon.push("mlp", Mlp(1).state_dict(), {"step": "1200"}, stage=True, labels=["next"])
    daemon.ctl("canary", "mlp", 2, 25, "-m", "try it")
    with under_load(daemon, "mlp", {1: Mlp(0), 2: Mlp(1)}):
        browser.get(f"http://{daemon.http_address}/")
        until(lambda: all(points_in(browser, plot) >= 2 for plot in ("rate", "latency", "memory")))
        assert float(text_of(browser, "#rate b").removesuffix("/s").replace(",", "")) > 0
        assert text_of(browser, "#latency b").endswith("s")
        until(lambda: [row[2] for row in rows_of(browser, "#models")] == ["25%", "75%"])
    assert text_of(browser, "#health") == "ready"
    assert text_of(browser, "#memory b").endswith("MiB")
    canary, current = rows_of(browser, "#models")
    assert (canary[0], canary[1], canary[6]) == ("2 canarynext", "25%", "step 1200")
    assert (current[0], current[1]) == ("1 current", "75%")
    assert rows_of(browser, "#events")[0][1:] == [
        "mlp",
        "canary",
        "version 2 gets 25% of the traffic try it",
    ]

    daemon.ctl("activate", "mlp", 2)
    until(lambda: [row[1] for row in rows_of(browser, "#models")] == ["100%", "by name"])
    assert daemon.call("mlp", {}, version=1).exception()
    until(lambda: rows_of(browser, "#models")[1][3].endswith("1 failed"))
    assert browser.get_log("browser") == []
    controls = browser.find_elements(By.CSS_SELECTOR, "form, button, input, a")
    assert not any(control.is_displayed() for control in controls)
    fetched = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert {url.split("/")[2] for url in fetched} == {daemon.http_address}
    daemon.stop()
    until(lambda: text_of(browser, "#health") == "unreachable")


def test_names_and_metadata_are_text_and_events_outlast_a_restart(serve, models, browser):
    save_model(models / MARKUP, Mlp())
    daemon = serve()
    daemon.push(MARKUP, Mlp(1).state_dict(), {MARKUP: MARKUP}, labels=[MARKUP], message=MARKUP)
    daemon.stop()
    save_model(models / "broken", Mlp(), json.dumps({MARKUP: 1}))
    daemon = serve("--ready-when", "any")
    until(lambda: daemon.info("broken").problem)
    browser.get(f"http://{daemon.http_address}/")
    until(lambda: rows_of(browser, "#models"))
    assert text_of(browser, "#models").count(MARKUP) == 6
    assert "unknown key '<img src=x" in text_of(browser, ".problem")
    assert [MARKUP, "push", f"serving version 2 {MARKUP}"] in [
        row[1:] for row in rows_of(browser, "#events")
    ]
    assert browser.find_elements(By.CSS_SELECTOR, "img, #models b, #events b") == []
    assert browser.title == "torchd"


def test_beyond_loopback_it_leaves_out_the_events(serve, models, browser):
    save_model(models / "mlp", Mlp())
    daemon = serve("--http", "0.0.0.0:0")
    browser.get(f"http://{daemon.http_address.replace('0.0.0.0', '127.0.0.1')}/")
    until(lambda: rows_of(browser, "#models"))
    assert text_of(browser, "#events") == "Events are shown only where admin calls are allowed."


def test_the_readmes_picture(serve, models, browser, tmp_path):
    """With TORCHD_SCREENSHOT set to a file's name, this runs for longer and writes it."""
    shutil.copytree(EXAMPLE / "digits", models / "digits")
    save_triton(models / "ranker", MLP_CONFIG, {7: Mlp()})
    daemon = serve()
    browser.get(f"http://{daemon.http_address}/")
    target = os.environ.get("TORCHD_SCREENSHOT")

    def traffic_until(points):
        while (shown := points_in(browser, "memory")) < points:
            calls = [
                daemon.call("digits", {"x": torch.rand(1, 64) * 16})
                for _ in range(8 + shown % 7 * 2)
            ]
            for call in [*calls, daemon.call("ranker", {"INPUT__0": torch.rand(1, 4)})]:
                call.result()

    traffic_until(12 if target else 1)
    daemon.ctl("label", "digits", "stable", 1)
    daemon.ctl("push", "digits", EXAMPLE / "final.safetensors", "--stage", "-m", "final checkpoint")
    daemon.ctl("canary", "digits", 2, 10)
    traffic_until(30 if target else points_in(browser, "memory") + 2)
    assert [row[1] for row in rows_of(browser, "#models")] == ["10%", "90%", "100%"]
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert browser.find_element(By.TAG_NAME, "body").screenshot(
        target or str(tmp_path / "page.png")
    )


def test_a_person_can_try_a_text_or_an_image(serve, models, browser, tmp_path):
    tm.save_classifier(models / "mood", labels=(MARKUP, "b", "c"))
    tm.save_vit(models / "vit")
    (tmp_path / "cat.jpg").write_bytes(file := tm.encoded(tm.photo()))
    daemon = serve()
    browser.get(f"http://{daemon.http_address}/")
    until(lambda: browser.find_element(By.ID, "try").is_displayed())
    for model, field, typed, body in [
        ("mood", "text", "a fine film", b"a fine film"),
        ("vit", "image", str(tmp_path / "cat.jpg"), file),
    ]:
        Select(browser.find_element(By.NAME, "model")).select_by_value(model)
        browser.find_element(By.NAME, field).send_keys(typed)
        browser.find_element(By.CSS_SELECTOR, "#try button").click()
        labels = list(daemon.post(f"/predictions/{model}", body)[1])
        until(lambda labels=labels: [row[0] for row in rows_of(browser, "#answer")] == labels, 10)
        assert "Version 1 answered" in text_of(browser, "#answer")
    assert browser.title == "torchd"
