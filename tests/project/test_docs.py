import re

import pytest

from tests.support import ROOT, needs_module, needs_program, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    for module in set(re.findall(r"^(?:import|from) (\w+)", code_of(page), re.M)):
        needs_module(module)
        if module == "mpi4py":  # which installs without an MPI library
            needs_program("mpirun")
    (tmp_path / "page.py").write_text(code_of(page) + "\nprint('reached the end')", encoding="utf-8")
    assert run_python("page.py", cwd=tmp_path).endswith("reached the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
