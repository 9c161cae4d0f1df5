"""make install, uninstall and deb, into temporary directories. `make test-install` goes further."""

import os
import re

from harness import BUILD, REPOSITORY, need_program
from host.support import run

PROGRAMS = ("keysteerd", "keysteerctl", "keysteer-bench")


def make(*words):
    """Takes the programs as they are: other tests are running them."""
    build = os.path.relpath(BUILD, REPOSITORY)
    as_they_are = [f"--old-file={build}/{program}" for program in PROGRAMS]
    environment = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
    return run("make", "-C", REPOSITORY, f"BUILD={build}", *as_they_are, *words, env=environment)


def test_what_is_installed_works_and_uninstall_removes_it(tmp_path):
    make("install", f"PREFIX={tmp_path}")
    for program in PROGRAMS:
        flags = set(re.findall(r"--\w[\w-]+", run(tmp_path / "bin" / program, "--help")))
        page = tmp_path / f"share/man/man1/{program}.1"
        text = run(need_program("groff"), "-man", "-ww", "-Tascii", "-rHY=0", "-P-cbou", page)
        assert not re.search(r"troff:|@[A-Z]+@", text)
        assert flags and flags <= set(re.findall(r"--\w[\w-]+", text))

    unit = tmp_path / "lib/systemd/system/keysteer.service"
    assert f"ExecStart={tmp_path}/bin/keysteerd " in unit.read_text()
    assert "keysteer" not in run(need_program("systemd-analyze"), "verify", "--man=no", unit)

    make("uninstall", f"PREFIX={tmp_path}")
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_the_package_holds_everything_and_needs_no_compiler(tmp_path):
    need_program("dpkg-shlibdeps")
    make("deb", f"DEB_DIRECTORY={tmp_path}")
    (package,) = tmp_path.glob("keysteer_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert all(library in depends for library in ("libbpf", "libxdp", "libmicrohttpd"))
    assert not re.search(r"clang|llvm|-dev", depends)

    tree = tmp_path / "tree"
    run("dpkg-deb", "--extract", package, tree)
    assert run(tree / "usr/bin/keysteerd", "-V") == run(BUILD / "keysteerd", "-V")
    assert "=/usr/bin/keysteerd " in (tree / "lib/systemd/system/keysteer.service").read_text()
    assert '\nKEYSTEER_FLAGS="-l 127.0.0.1 ' in (tree / "etc/default/keysteer").read_text()
    assert (tree / "usr/share/man/man1/keysteerd.1.gz").exists()
