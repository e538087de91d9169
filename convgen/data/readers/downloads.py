"""Data sets that are known by name, and downloaded once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convgen.data.cache import file_lock
from convgen.errors import Error
from convgen.runtime.cache import cache_folder
from convgen.util.progress import bar, note

_SILENT_SECONDS = 30


@dataclass(frozen=True)
class Download:
    mirrors: tuple[str, ...]
    sha256: dict[str, str]  # by file
    class_names: tuple[str, ...] = ()


def _idx_files(*sums: str) -> dict[str, str]:
    names = [f"{part}-{field}-ubyte.gz" for part in ("train", "t10k") for field in ("images-idx3", "labels-idx1")]
    return dict(zip(names, sums, strict=True))


DOWNLOADS = {
    "mnist": Download(
        ("https://storage.googleapis.com/cvdf-datasets/mnist/", "https://ossci-datasets.s3.amazonaws.com/mnist/"),
        _idx_files(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    "fashion_mnist": Download(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        _idx_files(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    "cifar10": Download(
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
}
NAMES = ("mnist_sample", *DOWNLOADS)


def place_of(name: str) -> Path:
    """The folder of a data set's files. It appears whole, and after its checksums have held, or not at all."""
    if name not in DOWNLOADS:
        return Path(__file__).with_name(name)
    folder = cache_folder() / "downloads" / name
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(folder.with_suffix(".lock")):
            if not folder.is_dir():  # another process may have made it meanwhile
                _download(name, folder)
    return folder


def _download(name: str, folder: Path) -> None:
    import pooch  # type: ignore[import-untyped]

    note(f"downloading {name} to {folder}")
    draft = folder.with_suffix(".draft")  # it keeps the files that an earlier attempt got
    for path in [_fetch(name, file, draft) for file in DOWNLOADS[name].sha256]:
        if path.name.endswith(".tar.gz"):
            pooch.Untar(extract_dir=".")(str(path), "download", None)
            path.unlink()
    draft.rename(folder)


def _fetch(name: str, file: str, folder: Path) -> Path:
    import pooch

    download, failures = DOWNLOADS[name], []
    pooch.get_logger().setLevel("WARNING")
    for mirror in download.mirrors:
        progress: Any = bar(file, 1, "B")  # pooch sets its total
        try:
            downloader = pooch.HTTPDownloader(progressbar=progress, chunk_size=1 << 16, timeout=_SILENT_SECONDS)
            return Path(pooch.retrieve(mirror + file, download.sha256[file], file, folder, downloader=downloader))
        except ValueError:
            failures.append(f"{mirror}{file} came with a wrong checksum")
        except OSError as error:
            failures.append(f"{mirror}{file}: {error}")
        finally:
            progress.close()
    raise Error(f"cannot download {name}: {'; '.join(failures)}. If you have its files, give their folder as the data")
