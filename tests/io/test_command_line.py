import os
import subprocess
import sys


def test_a_refusal_is_one_message_even_where_the_output_cannot_spell_a_heading(tmp_path):
    (tmp_path / "v.csv").write_text("id,day,体积\n1,0,big\n", "utf-8")
    command = [sys.executable, "-m", "difftumor", "xenograft", "v.csv", "--column", "volume=体积"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: v.csv, row 2, column") and done.stderr.count("\n") == 1
