import pandas as pd

from bayesview.io.tables import write_table


def test_write_table_escapes_formulas_but_not_numbers(tmp_path):
    path = tmp_path / "table.csv"
    write_table(pd.DataFrame({"text": ["=1+1", "@x", "-cmd", "-3", "猫"], "number": -1.5}), path)
    table = pd.read_csv(path)
    assert table["text"].tolist() == ["'=1+1", "'@x", "'-cmd", "-3", "猫"]
    assert (table["number"] == -1.5).all()
