"""Operates an HTML report in Chromium, from a page that loads it in a frame."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from gender_torch.inference.results import Turn
from gender_torch.reports.archive import ArchiveReportBuilder
from gender_torch.reports.html import PAGE_ROW_COUNT
from gender_torch.reports.rendering import save_report
from gender_torch.reports.timeline_image import TIMELINE_WIDTH

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CHROMIUM_OPTIONS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--allow-file-access-from-files"),
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),  # required for root
]
MARKUP_NAME = "<b>0</b>.wav"
RECORDING_COUNT = 600
DRIVER_PAGE = """<!DOCTYPE html><iframe src="report.html"></iframe><output></output><script>
onload = () => {
  const page = frames[0], section = page.document.querySelector(".timeline").closest("section");
  const getNames = () => [...section.querySelectorAll("tbody tr")].filter((row) => row.checkVisibility())
    .map((row) => row.cells[0].textContent);
  const results = { initial: getNames(), timelineWidth: section.querySelector(".timeline").naturalWidth };
  const recordAfter = (name, action) => { action(); results[name] = getNames(); };
  const headings = section.querySelectorAll("th button"), filter = section.querySelector("input");
  recordAfter("secondPage", () => section.querySelectorAll(".controls button")[1].click());
  recordAfter("ascending", () => headings[3].click());
  recordAfter("descending", () => headings[3].click());
  recordAfter("printed", () => page.dispatchEvent(new Event("beforeprint")));
  recordAfter("afterPrint", () => page.dispatchEvent(new Event("afterprint")));
  recordAfter("filtered", () => { filter.value = "599.WAV"; filter.dispatchEvent(new Event("input")); });
  document.querySelector("output").textContent = JSON.stringify(results);
};
</script>"""


@pytest.mark.skipif(CHROMIUM_PATH is None, reason="Chromium is not installed")
def test_recording_table_pages_sorts_filters_and_prints(tmp_path):
    builder, names = ArchiveReportBuilder(), [MARKUP_NAME, *(f"{index}.wav" for index in range(1, RECORDING_COUNT))]
    builder.add_recording([Turn(MARKUP_NAME, 0, 5, "no_speech", None)])
    for index, name in enumerate(names[1:], 1):  # the female share increases with the index
        builder.add_recording([Turn(name, 0, index, "female", 0.9), Turn(name, index, 1000, "male", 0.1)])
    save_report(builder.build_report(), tmp_path / "report.html")
    (tmp_path / "driver.html").write_text(DRIVER_PAGE)
    arguments = [f"--user-data-dir={tmp_path}/profile", "--dump-dom", (tmp_path / "driver.html").as_uri()]
    process = subprocess.run([CHROMIUM_PATH, *CHROMIUM_OPTIONS, *arguments], capture_output=True, text=True, timeout=60)
    assert (
        json.loads(html.unescape(re.search("<output>(.*)</output>", process.stdout)[1]))
        == {
            "initial": names[:PAGE_ROW_COUNT],
            "timelineWidth": TIMELINE_WIDTH,
            "secondPage": names[PAGE_ROW_COUNT : 2 * PAGE_ROW_COUNT],
            "ascending": names[1 : PAGE_ROW_COUNT + 1],  # a missing share is last in both directions
            "descending": names[::-1][:PAGE_ROW_COUNT],
            "printed": names[::-1][:500],
            "afterPrint": names[::-1][:PAGE_ROW_COUNT],
            "filtered": ["599.wav"],
        }
    )
