"""The metrics, and files as people save them."""

import csv
import io
import json
import os
from pathlib import Path

import pytest

from samebits.llm.files import Columns, read_prompts

HEADER = ["id", "run", "response", "expected"]
RUNS = {
    "a": ("(B)", ["Answer: B", "Answer: B", "Answer: B"]),
    "b": ("C", ['So, "é";\nAnswer: C', "Answer: C", "Answer: C "]),
    "c": ("D", ["Answer: D now", "Answer: D now", "Answer: A now"]),
    "NA": ("A", ["NA", "NA", "NA"]),
    "7": ("", ["007", "7", "7.0"]),
    "007": ("", ["", "", ""]),
}
ROWS = [[name, str(run), texts[run], expected] for run in range(3) for name, (expected, texts) in RUNS.items()]
ANSWER = ("--answer", r"Answer: (\w)")


def as_csv(rows=ROWS, header=HEADER, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
    return text.getvalue()


def as_lines(rows=ROWS):
    return "".join(json.dumps(dict(zip(HEADER, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)


def scored(llm, data, name="r.csv", *options):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return llm("--responses", name, *ANSWER, *options)


def test_the_metrics(llm):
    report = scored(llm, as_csv())
    shares = [report[key] for key in ("prompts", "runs", "tar_raw", "tar_answer", "logits_identical")]
    assert shares == [6, 3, 3 / 6, 2 / 6, None] and report["unparsed_responses"] == 9
    assert report["accuracy"] == {"runs": [3 / 4, 3 / 4, 2 / 4], "best": 3 / 4, "worst": 2 / 4}
    divergences = [(each["id"], each["position"], each["runs"], each["tokens"]) for each in report["unstable"]]
    assert divergences == [
        ("b", 0, ["0", "1"], ["So", "Answer"]),
        ("c", 3, ["0", "2"], ["D", "A"]),
        ("7", 0, ["0", "1"], ["007", "7"]),
    ]
    assert llm("--responses", "r.csv")["tar_answer"] is None


SAVED_AS = {
    "bom.csv": as_csv().encode("utf-8-sig"),
    "unicode.txt": as_csv(delimiter="\t").encode("utf-16"),
    "big-endian.csv": ("\ufeff" + as_csv()).encode("utf-16-be"),
    "unmarked.csv": as_csv().encode("utf-16-le"),
    "wide.csv": as_csv().encode("utf-32"),
    "comma in a name.csv": as_csv([[*row, "1"] for row in ROWS], [*HEADER, "cost, in cents"], delimiter=";"),
    "spaced.csv": "id, run, response, expected\n"
    + as_csv(quoting=csv.QUOTE_ALL).partition("\n")[2].replace('","', '", "'),
    "ansi.csv": as_csv(delimiter=";").encode("cp1252"),
    "mac.csv": as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "title.csv": "sep=;\nMy results;;;\n\n" + as_csv(delimiter=";") + ";;;\n\n",
    "header.csv": as_csv([["", *row, ""] for row in ROWS], ["", "ID", " Run", "Response ", "EXPECTED", ""]),
    "joined.csv": as_csv(ROWS[:6]) + "\ufeff" + as_csv(ROWS[6:]),
    "windows.jsonl": as_lines().replace("\n", "\r\n\r\n").encode("utf-16"),
    "array.json": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=1),
    "misnamed.csv": as_lines(),
    "no suffix": as_lines().rstrip(),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_another_way_of_saving_gives_the_same(llm, name):
    assert scored(llm, SAVED_AS[name], name) | {"notes": 0} == scored(llm, as_csv()) | {"notes": 0}


def test_each_file_may_be_a_run_and_numbers_stay_as_written(llm):
    Path("a").write_text('{"key": 1, "out": 1.0}\n{"key": 2, "out": "x"}\n{"key": 3, "out": null}')
    Path("b").write_text("key,out\n1,1.00\n2,x\n3,y\n")
    report = llm("--responses", "a", "b", "--id-column", "key", "--response-column", "out")
    assert [report[key] for key in ("runs", "tar_raw", "scored_prompts", "failed_requests")] == [2, 0.5, 2, 1]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (as_csv(ROWS[:-3] + ROWS[-2:]), "prompt 'NA' lacks run 2"),
        (as_csv([*ROWS, ROWS[1]]), "prompt 'b' has run 0 twice: r.csv, line 3, and r.csv, line 21"),
        (as_csv([*ROWS, ["c", "9", "", ""]]), "prompt 'c' has run 9"),
        (as_csv([*ROWS[:-1], ["a", "3", "", "Z"]]), "prompt 'a' expects 'Z'"),
        (as_csv(ROWS[:6]), "at least two"),
        (as_csv(header=["id", "run", "text", "gt"]), "only 'id', 'run', 'text', 'gt'; name it with --response-column"),
        (as_csv(header=["key", *HEADER[1:]]), "--id-column"),
        ('id,run,response\n1,1,"open\n1,2,x\n', "line 2, has a quotation mark"),
        ("id,run,response\n1,1,yes, it is\n", "line 2, has more cells"),
        ("id,run,response,\n1,1,yes, it is\n", "line 2, has more cells"),
        ("id,run,response\n1,1,yes\n1,2\n", "line 3, ends before the column 'response'"),
        ("id,run,prompt,response\n1,1,Why?,x\n1,2,How?,x\n", "prompt '1' has another text"),
        ("id,run,response\n", "no rows"),
        ("id,run,response\n1,1,\n1,2,\n", "every response of r.csv is empty"),
        ("", "is empty"),
        ("\ufeff", "is empty"),
        (b"PK\3\4", "workbook"),
    ],
)
def test_a_fault_in_a_file_is_named(llm, data, words):
    report = scored(llm, data)
    assert words in report["reason"] and report["tar_raw"] is None


def test_a_cut_line_of_json_is_named(llm):
    assert "line 18, is not JSON" in scored(llm, as_lines()[:-5], "r.jsonl")["reason"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", '\ufeff{"a"}, b\r\n\r\n NA\u2028x\r\n'),
        ("p.csv", 'Prompt\n"{""a""}, b"\n NA\u2028x\n'),
        ("p.csv", 'prompt\n{"a"}, b\n NA\u2028x\n'),
        ("p.txt", 'id\tPrompt\r\n1\t"{""a""}, b"\r\n2\t NA\u2028x\r\n'),
        ("p.jsonl", '{"prompt": "{\\"a\\"}, b"}\n" NA\u2028x"\n'),
    ],
)
def test_prompts(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    prompts = read_prompts(str(tmp_path / name), Columns(), [])
    assert [(each.id, each.text) for each in prompts] == [("1", '{"a"}, b'), ("2", " NA\u2028x")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "café", "Grüße", "£", "½ °C", "Dear Sir,", "'tis, 'twas; a|b\tc"])
def test_a_short_file_is_not_misread(tmp_path, encoding, text):
    for name, header in (("p.txt", ""), ("p.csv", "prompt\n")):
        (tmp_path / name).write_bytes(f"{header}{text}\n".encode(encoding))
        [prompt] = read_prompts(str(tmp_path / name), Columns(), notes := [])
        assert (prompt.text, len(notes)) == (text, encoding == "cp1252" and not text.isascii())


def test_the_table_the_page_and_the_status(project):
    project.write("r.csv", as_csv([["<b>\x1b", run, text, ""] for run, text in enumerate(["a <i>", "a <script>"])]))
    done = project.samebits("llm", "--responses", "r.csv", "--html", "r.html")
    assert done.returncode == 1 and "\x1b" not in done.stdout
    assert "(TARr@2)  0.0%   0 of 1" in done.stdout and "'i'      'script'" in done.stdout
    page = (project.folder / "r.html").read_text()
    assert "&lt;b&gt;" in page and "<script" not in page and 'a &lt;<span class="marked">script' in page


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give --model"),
        ("--model m", "needs --prompts"),
        ("--endpoint localhost:1 --model m --prompts p", "must be a URL"),
        ("--endpoint http://127.0.0.1:1 --model m --prompts p --portable", "--portable does not go with --endpoint"),
        ("--responses r --answer (", "no regular expression"),
        ("--responses r.json --html r.json", "would overwrite"),
    ],
)
def test_bad_usage(project, arguments, words):
    done = project.samebits("llm", *arguments.split())
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.skipif("SAMEBITS_PUBLISHED" not in os.environ, reason="it names the folder with Atil et al.'s responses")
@pytest.mark.parametrize(
    ("task", "counts"),
    [
        ("navigate", [150, 150, 232, 132]),
        ("college_mathematics", [45, 47, 67, 30]),
        ("public_relations", [85, 85, 98, 75]),
    ],
)
def test_the_published_counts(llm, task, counts):
    file = Path(os.environ["SAMEBITS_PUBLISHED"], f"{task}.csv")
    report = llm("--responses", file, "--id-column=rubric_id", "--expected-column=gt", "--answer", r':"\(?(\w+)')
    shares = report["tar_raw"], report["tar_answer"], report["accuracy"]["best"], report["accuracy"]["worst"]
    assert [round(share * report["prompts"]) for share in shares] == counts
