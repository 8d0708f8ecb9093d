"""Opens a file that `--json` wrote, whichever version of flashpool wrote it."""

import json

from flashpool._bench.results import FORMAT, Bound, Figure, Results, Row, Setting


def results_from(text: str) -> Results:
    sections = json.loads(text)
    if sections.pop("format") != FORMAT:
        raise ValueError(f"these results are not in format {FORMAT}")
    for key in ("rows", "sweep"):
        sections[key] = [Row(**row | {"setting": Setting(**row["setting"])}) for row in sections[key]]
    for figure in sections["figures"]:
        del figure["met"]
        figure["target"] = figure["target"] and Bound(**figure["target"])
    sections["figures"] = [Figure(**figure) for figure in sections["figures"]]
    return Results(**sections)
