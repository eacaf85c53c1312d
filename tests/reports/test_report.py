"""The HTML report, as a file and in Chromium."""

import base64
import io
import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from covidnets import Client, write_output
from covidnets.reports.report import as_html, pictures_in
from covidnets.scans.reading import read_slice
from tests import samples
from tests.reports.studies import MODEL, PEAK, answer, study_of
from tests.servers import wait_until

FOLDER = '<img src=x onerror="document.title=1"><!--<script>'


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver") or pytest.skip("needs chromium-driver")
    options = webdriver.ChromeOptions()
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"]
    flags = ["headless", "window-size=1400,1000", *(f"disable-{name}" for name in quiet)]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Healthy, but for image 4, which looks like COVID-19. Image 9 was skipped."""
    folder = tmp_path_factory.mktemp("study") / FOLDER
    samples.write_series(folder, 12, step=6, SeriesDescription="</script><b>Lung")
    return study_of(folder, {3: "covid", 8: "skipped"}, "healthy", keys=(3, 10))


class Page:
    def __init__(self, browser, path, study):
        path.write_text(as_html(study, MODEL), "utf-8")
        browser.get(path.as_uri())
        self.browser = browser

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    @property
    def image(self):
        return int(re.match(r"Image (\d+)", self["#place"].text)[1])

    def press(self, key):
        ActionChains(self.browser).send_keys(key).perform()
        return self.image

    def pixels(self):
        wait_until(lambda: self["#picture"].get_attribute("aria-busy") == "false")
        url = self.browser.execute_script("return arguments[0].toDataURL()", self["#picture"])
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))), int)

    def tint(self):
        pixels = self.pixels()
        return pixels[..., 0] - pixels[..., 2]


@pytest.fixture
def page(browser, study, tmp_path):
    yield Page(browser, tmp_path / "report.html", study)
    assert not browser.get_log("browser")


def test_the_report_is_self_contained_and_says_what_it_must(server, tmp_path):
    samples.write_series(tmp_path / "scan", seed=1, step=12)
    with Client(server.url) as client:
        prediction = client.predict(tmp_path / "scan")
    write_output(prediction, tmp_path / "results")
    text = (tmp_path / "results/study-1.html").read_text("utf-8")
    verdict = f"Verdict: {prediction.studies[0].label}"
    for words in (verdict, prediction.model.id, "research use only", "not calibrated"):
        assert words in text
    assert len(pictures_in(text)) == 6
    assert not re.search(r'(src|href)="|url\(|https?:', text)
    assert not re.search(samples.PATIENT_NAME.replace("^", "|"), re.sub(r"[\w+/]{99,}", "", text))


def test_it_shows_the_extent_and_names_as_text(page):
    text = page["body"].text
    for words in (FOLDER, "</script><b>Lung", samples.PATIENT_ID, "12.5%", "from COVID-19 only"):
        assert words in text
    assert "11 of 12 slices classified, covering 72 mm" in text
    assert page.browser.title == "covidnets: healthy"
    assert len(page.browser.find_elements("css selector", "polyline")) == 3


def test_keys_and_the_wheel_scroll_from_the_head_to_the_feet(page):
    assert page.image == 4, "it opens on the most suspicious key slice"
    keys = Keys.HOME, Keys.UP, Keys.DOWN, Keys.RIGHT, Keys.LEFT, Keys.END, Keys.PAGE_UP
    assert [page.press(key) for key in keys] == [12, 12, 11, 10, 11, 1, 11]
    for pixels, image in ((120, 10), (53, 9), (-120, 10)):
        origin = ScrollOrigin.from_element(page["#screen"])
        ActionChains(page.browser).scroll_from_origin(origin, 0, pixels).perform()
        wait_until(lambda image=image: page.image == image)


def test_the_plot_and_the_buttons_lead_to_marked_slices(page):
    for mark, image, words in (
        ("skipped", 9, "Skipped: no lung"),
        ("contradicting", 4, "Contradicting: covid"),
    ):
        for control in (f"#plot path.{mark}", f"button#{mark}"):
            assert page.press(Keys.HOME) == 12
            assert not page["#mark"].text
            plot, target = page["#plot"].rect, page[control].rect
            if "plot" in control:
                offset = target["x"] - plot["x"] - plot["width"] / 2
                actions = ActionChains(page.browser)
                actions.move_to_element_with_offset(page["#plot"], offset, 0).click().perform()
            else:
                page[control].click()
            assert page.image == image
            assert words in page["#mark"].text
    assert "covid 88%" in page["#finding"].text
    assert page.press("s") == 9
    page["#keys button"].click()
    assert page.image == 11


def test_the_overlay_lies_where_the_networks_looked_and_can_be_switched(page, study):
    def centre(tint):
        return np.argwhere(tint > 0.9 * tint.max()).mean(0)

    assert centre(page.tint()) == pytest.approx(PEAK, abs=2)
    assert page["#legend"].text == "■ evidence for covid"
    page["#layer option[value='']"].click()
    assert centre(page.tint()) == pytest.approx((100 + 176 / 2, 200 + (112 - 32) / 2), abs=2)
    page.press("o")
    assert not page.tint().any()
    grey = read_slice(study.slices[3].source.read()).grey
    assert np.abs(page.pixels()[..., 0] - grey).mean() < 3


def test_sides_are_marked_only_where_the_file_states_them(page, tmp_path):
    right, left = page["#right"], page["#left"]
    assert (right.text, left.text) == ("R", "L")
    assert right.rect["x"] < left.rect["x"]
    Image.new("L", (512, 400), 90).save(tmp_path / "slice.png")
    study = study_of(tmp_path / "slice.png", opacity_percent=None, length_mm=None)
    page = Page(page.browser, tmp_path / "picture.html", study)
    assert not page["#right"].is_displayed()
    assert "does not estimate opacity" in page["body"].text


@pytest.mark.parametrize("oriented", [True, False])
def test_so_too_in_a_volume(tmp_path, oriented):
    image = samples.nifti_image(samples.chests(2), axes="RAS")
    if not oriented:
        image = type(image)(image.dataobj, np.eye(4))
    (tmp_path / "scan.nii").write_bytes(image.to_bytes())
    text = as_html(study_of(tmp_path / "scan.nii"), MODEL)
    assert text.count('"sided":true') == 2 * oriented
    assert len(pictures_in(text)) == 2
    assert '"name":"Frame 2"' in text


def test_a_refilled_folder_never_lends_its_pictures(tmp_path, caplog):
    samples.write_series(tmp_path, 3, series="first")
    study = study_of(tmp_path)
    samples.write_series(tmp_path, 2, seed=1, series="next", PatientID="NEXT")
    text = as_html(study, MODEL)
    assert list(pictures_in(text)) == [study.slices[2].path]
    assert "2 slices have no picture" in text
    assert "lacks 2 pictures" in caplog.text


@pytest.mark.parametrize(("count", "megabytes", "shown"), [(300, 10, 300), (3000, 20, 601)])
def test_even_noise_stays_small_and_every_peak_stays_in_view(tmp_path, count, megabytes, shown):
    noise = np.random.default_rng(0).integers(0, 256, (512, 512), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.bmp")
    study = study_of(tmp_path / "noise.bmp", label="healthy")
    slices = tuple(
        answer(replace(study.slices[0].source, path=str(at)), "healthy" if at != 237 else "other")
        for at in range(count)
    )
    text = as_html(replace(study, slices=slices, key_slices=slices[1:2]), MODEL)
    assert len(text.encode()) < megabytes * 1e6
    assert len(pictures_in(text)) == shown
    assert {"1", "237"} < pictures_in(text).keys()
