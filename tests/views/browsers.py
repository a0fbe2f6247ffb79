"""Opens the HTML page in a headless browser, and acts on it as a user would."""

import json
import os
import shutil

import pytest
from gilscope.analysis.views.exports import export
from selenium import webdriver

from tests.pythons import geckodriver

_CHROMIUM_FLAGS = """headless disable-gpu disable-quic no-first-run disable-background-networking
    disable-component-update disable-sync"""
LAPTOP = 1366, 768


def chromium(profile):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in [*_CHROMIUM_FLAGS.split(), f"user-data-dir={profile}"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium won't start as root without it
    options.enable_bidi = True
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def firefox(profile):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs firefox on PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    for argument in "-headless", "-profile", str(profile):
        options.add_argument(argument)
    options.enable_bidi = True
    return webdriver.Firefox(options, webdriver.FirefoxService(geckodriver()))


class Page:
    def __init__(self, browser, path):
        self.browser, self.path = browser, path
        self.resize(*LAPTOP)

    def resize(self, width, height):
        size = {"width": width, "height": height}
        self.browser.browsing_context.set_viewport(context=self.browser.current_window_handle, viewport=size)

    def open(self, report):
        export(report, "html", self.path)
        self.browser.get("about:blank")
        self.browser.get(self.path.as_uri())

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        return [element.text for element in self.all(selector)]

    def click(self, selector, text=""):
        target = next(each for each in self.all(selector) if text in each.text)
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", target)
        target.click()

    def press(self, *keys):
        webdriver.ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def evaluate(self, expression):
        """Once the next frame has been drawn. It sees the names of the page's own script."""
        context = {"context": self.browser.current_window_handle}
        code = f"new Promise(requestAnimationFrame).then(() => JSON.stringify(({expression}) ?? null))"
        answer = self.browser.script.evaluate(expression=code, target=context, await_promise=True)
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    def place(self, lane, time):
        row = f"rows.findIndex((row) => row.lane === data.lanes[{lane}])"
        return self.evaluate(f"[toX({time}), ({row} + 0.4) * ROW_PX - scroller.scrollTop]")

    def point(self, lane, time, block="center"):
        (canvas,) = self.all("#lanes")
        self.evaluate(f"canvas.scrollIntoView({{block: '{block}'}})")
        (x, y), size = self.place(lane, time), canvas.size
        chain = webdriver.ActionChains(self.browser, duration=0)
        return chain.move_to_element_with_offset(canvas, x - size["width"] / 2, y - size["height"] / 2)

    def colour(self, lane, time):
        x, y = self.place(lane, time)
        pixel = self.evaluate(f"[...canvas.getContext('2d').getImageData({x}, {y}, 1, 1).data]")
        return f"#{bytes(pixel[:3]).hex()}"
