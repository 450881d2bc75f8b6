"""`tokenloom env`."""

from tokenloom.cli.tables import print_table


def env() -> None:
    """Show the libraries and devices that Tokenloom finds, and what stands in its way."""
    import torch

    from tokenloom.bench.report import hardware, versions
    from tokenloom.runner.devices import free_bytes, missing_build_tool

    rows = [(name, version or "none") for name, version in versions().items()]
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *cards):
        found = hardware(device)
        detail = f"capability {found['capability']}" if device.type == "cuda" else f"{found['cpu_threads']} threads"
        memory = f"{free_bytes(device) / 2**30:.1f} of {found['memory_bytes'] / 2**30:.1f} GiB free"
        rows.append((str(device), f"{found['device']}, {detail}, {memory}"))
    if not cards:
        cause = "no CUDA device is visible" if torch.version.cuda else "this build of PyTorch has no CUDA"
        rows.append(("gpu", f"none ({cause}), so models run on the CPU"))
    rows.append(("C compiler", missing_build_tool() or "found, with Python.h"))
    print_table(["item", "found"], rows, left=2)
