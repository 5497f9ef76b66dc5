import json

from bench import scoreboard


def test_published_tables_are_those_of_the_scoreboard():
    assert [p.name for p, text in scoreboard.render_pages().items() if p.read_text() != text] == []


def test_a_new_seed_replaces_the_drawn_sizes(tmp_path, monkeypatch):
    monkeypatch.setitem(scoreboard.BOARDS, "cpu", path := tmp_path / "board.json")
    for case, drawn, seed, time in ("a", False, 0, 1), ("b", True, 0, 1), ("c", True, 1, 4):
        row = {"job": "job", "case": case, "threads": 1, "seed": seed, "drawn": drawn}
        row["limit"] = "copy", 0.8
        scoreboard.update_board("cpu", row | {"pycsx": time, "peers": {"p/1": 4, "q": 9}})
    assert [row["case"] for row in json.loads(path.read_text())["rows"]] == ["c", "a"]
    table = scoreboard.format_table(scoreboard.group_rows("cpu"))
    assert table.endswith("| job | p | 2.0x | 1.0-4.0x | 1 of 2 | 1 |")
