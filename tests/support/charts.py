"""Reads and works the dashboard's charts in a browser."""

import numpy as np

import gradlog
from gradlog.dashboard.page import write_page
from tests.support.browser import cell_colours, settled

RED, GREY, CLEAR = (240, 30, 70, 255), (130, 135, 145, 255), (0, 0, 0, 0)


def page_of(logdir, **options):
    """Writes the self-contained page of a log, and returns its URL."""
    write_page(gradlog.read(logdir, **options), logdir / "page.html")
    return (logdir / "page.html").as_uri()


def visit(page, url, fragment=""):
    page.goto("about:blank")
    page.goto(f"{url}#{fragment}")
    return settled(page)


def cells(frame, name):
    return frame.locator(".row", has=frame.get_by_title(name, exact=True)).locator(".cells")


def colour_at(frame, name, share, side=0):
    colours = cell_colours(settled(frame), name, side)
    return colours[int(share * len(colours))]


def brightest(frame, name, side=0):
    """The pixels of a row that are furthest up the colour scale, along which green rises."""
    colours = np.array(cell_colours(settled(frame), name, side))
    green = np.where(colours[:, 2] > 200, 0, colours[:, 1])  # the stripes of a NaN are pale
    return np.flatnonzero(green == green.max())


def hover(frame, target, share):
    box = target.bounding_box()
    target.hover(position={"x": share * box["width"], "y": box["height"] / 2})
    return frame.get_by_role("tooltip")


def figure(frame, label):
    """The layer view's figure of this name, for each run."""
    return frame.locator(f".figures tr:has(th:text-is('{label}')) td")


def strip(frame, title):
    return frame.locator(f".strip:has(h3[title='{title}'])")


def picked(frame):
    """The picked step, as the step axis names it."""
    return frame.locator(".steps b")


def line_tip(plot):
    """The highest point of a chart's lines, as a position to click."""
    points = [
        tuple(map(float, point.split(",")))
        for path in plot.locator("path.line").all()
        for point in path.get_attribute("d").replace("M", "").replace("L", "").split("h0")[:-1]
    ]
    return dict(zip("xy", min(points, key=lambda point: point[1])))
