"""Fetches a Debian kernel, and builds the initramfs that boots it."""

import lzma
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODULES = "virtio_pci 9pnet_virtio 9p virtio_net veth 8021q bonding bridge".split()
# The guest borrows /usr. Of /etc it gets only what programs need in order to start.
BORROWED_FILES = ("/etc/ld.so.cache", "/etc/protocols")


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def newest_package(series):
    pattern = rf"^linux-image-{re.escape(series)}\.[-+0-9deb]*-amd64-unsigned$"
    listing = output_of("apt-cache", "search", "--names-only", pattern)
    names = [line.split()[0] for line in listing.splitlines()]
    if not names:
        sys.exit(f"apt has no Linux {series}: this needs Debian 12's sources, and apt-get update")
    return max(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def fetch_kernel(series, directory):
    """Unpacks the kernel without installing it, once. Returns its tree and its release."""
    package = newest_package(series)
    release = package.removeprefix("linux-image-").removesuffix("-unsigned")
    tree = directory / release
    if not (tree / "lib/modules" / release / "modules.dep").exists():
        if not any(directory.glob(f"{package}_*.deb")):
            output_of("apt-get", "download", package, cwd=directory)
        output_of("dpkg-deb", "--extract", next(directory.glob(f"{package}_*.deb")), tree)
        output_of("depmod", "--basedir", tree, release)
    return tree, release


def copy_modules(tree, release, destination):
    """Numbered, so that loading them in the order of their names meets every dependency."""
    plan = output_of("modprobe", "-a", "--show-depends", "-d", tree, "-S", release, *MODULES)
    for number, name in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.M))):
        data = Path(name).read_bytes()
        target = destination / f"{number:02}-{Path(name).name.removesuffix('.xz')}"
        target.write_bytes(lzma.decompress(data) if name.endswith(".xz") else data)


def build_initramfs(tree, release, job):
    """The guest runs the shell script `job` in the repository, and powers off."""
    root, archive = tree / "initramfs", tree / "initramfs.cpio"
    shutil.rmtree(root, ignore_errors=True)
    for name in ("dev", "etc", "modules", "proc", "repository", "run", "sys", "tmp", "usr", "var"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "var/run").symlink_to("../run")
    copy_modules(tree, release, root / "modules")
    shutil.copy(shutil.which("busybox"), root / "busybox")
    shutil.copy(HERE / "init.sh", root / "init")
    shutil.copytree("/etc/alternatives", root / "etc/alternatives", symlinks=True)
    for name in filter(Path.exists, map(Path, BORROWED_FILES)):
        shutil.copy(name, root / "etc")
    (root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\nnobody:x:65534:65534::/:\n")
    (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "job").write_text(job)
    with archive.open("wb") as file:
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        command = ["cpio", "--quiet", "--create", "--format=newc", "--owner=0:0"]
        subprocess.run(command, input=names.encode(), stdout=file, cwd=root, check=True)
    return archive
