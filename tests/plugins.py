"""Other packages, installed for one test."""


def install(folder, monkeypatch, module, source, entry_points):
    """`entry_points` maps each group to its names and their targets. Ranks inherit sys.path."""
    info = folder / f"{module}-1.0.dist-info"
    info.mkdir(parents=True)
    (folder / f"{module}.py").write_text(source)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    sections = (f"[{group}]\n" + "\n".join(map(" = ".join, named.items())) for group, named in entry_points.items())
    (info / "entry_points.txt").write_text("\n".join(sections))
    monkeypatch.syspath_prepend(folder)
