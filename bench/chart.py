"""Draws ratios as bars, in SVG."""

from pathlib import Path

COLOURS = ["#2f6fb7", "#e08a2e", "#8a8f98", "#c3c7ce"]
LEFT, UNIT, BAR, TOP = 110, 130, 11, 60


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR}" fill="{colour}"/>'


def draw(path: Path, title: str, names: list[str], series: dict[str, list[float]]) -> None:
    group = (len(series) + 1) * (BAR + 1)
    width = round(LEFT + UNIT * max(1.15 * len(series), 3.5, *map(max, series.values())) + 50)
    height = TOP + group * len(names)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>', text(LEFT, 18, title)]
    for index, (label, ratios) in enumerate(series.items()):
        x = LEFT + 150 * index
        parts += [bar(x, 30, BAR, COLOURS[index]), text(x + 16, 40, label)]
        for row, ratio in enumerate(ratios):
            y = TOP + row * group + index * (BAR + 1)
            parts.append(bar(LEFT, y, UNIT * ratio, COLOURS[index]))
            parts.append(text(LEFT + UNIT * ratio + 4, y + 10, f"{ratio:.2f}"))
    for row, name in enumerate(names):
        parts.append(text(LEFT - 8, TOP + (row + 0.5) * group - 2, name, "end"))
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{height}" stroke="black"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
    path.write_text(
        "\n".join([f'{head} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"])
    )
