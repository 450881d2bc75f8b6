"""Results as pictures. Needs the extra `[plot]`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from tokenloom.bench.ceilings import Ceilings
from tokenloom.bench.kernel_bench import KernelTiming
from tokenloom.bench.workloads import Measurement
from tokenloom.core.errors import TokenloomError
from tokenloom.kernels.op import Cost

_Point = tuple[str, float, float, float]  # a label, FLOPs, bytes, seconds


def plot_kernels(path: Path, title: str, timings: Sequence[KernelTiming], ceilings: Ceilings) -> None:
    figure = Figure((8, 5), layout="constrained")
    points = [(f"{t.op}: {t.kernel}", t.flops, t.bytes, t.p50_seconds) for t in timings if t.p50_seconds]
    _roofline(figure.subplots(), points, ceilings)
    _save(figure, title, path)


def plot_choices(path: Path, title: str, costs: Sequence[tuple[str, Cost]], ceilings: Ceilings) -> None:
    """Where each shape's limit lies on the roofline, under the name of the kernel that gets it."""
    figure = Figure((8, 5), layout="constrained")
    points = [(label, c.flops, c.moved_bytes, ceilings.floor(c, True)) for label, c in costs if c.moved_bytes]
    _roofline(figure.subplots(), points, ceilings)
    _save(figure, title, path)


def plot_errors(path: Path, title: str, worst: dict[str, float]) -> None:
    """Each kernel's worst error, over what is allowed. Bars end at twice that."""
    figure = Figure((8, 1.2 + 0.25 * len(worst)), layout="constrained")
    axes, errors = figure.subplots(), worst.values()
    bars = axes.barh(list(worst), [min(e, 2) * 100 for e in errors], color=["C0" if e <= 1 else "C3" for e in errors])
    axes.bar_label(bars, [f" {error:.0%}" for error in errors])
    axes.axvline(100, color="black", linestyle="--")
    axes.set(xlabel="worst error, in % of the allowed", xlim=(0, 230))
    _save(figure, title, path)


def plot_workloads(path: Path, title: str, measurements: Sequence[Measurement], ceilings: Ceilings | None) -> None:
    figure = Figure((10 if ceilings else 5.5, 4), layout="constrained")
    panels = figure.subplots(1, 2 if ceilings else 1, squeeze=False)[0]
    _speed_per_user(panels[0], measurements)
    if ceilings:
        _roofline(
            panels[1], [(m.target, m.limit.flops, m.limit.bytes, m.seconds) for m in measurements if m.limit], ceilings
        )
    _save(figure, title, path)


def plot_start(path: Path, title: str, seconds: dict[str, float]) -> None:
    figure = Figure((5.5, 2), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh([f"{state} kernel cache" for state in seconds], list(seconds.values())), fmt=" %.1f")
    axes.set_xlabel("seconds from launch to the first token")
    _save(figure, title, path)


def _speed_per_user(axes: Axes, measurements: Sequence[Measurement]) -> None:
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for m in measurements:
        curves[m.target][m.workload.users] = m.output_tokens_per_second
        if m.share_of_limit:
            curves["the limit"][m.workload.users] = m.output_tokens_per_second / m.share_of_limit
    for label, totals in curves.items():
        users = sorted(totals)
        style = {"color": "black", "linestyle": "--", "marker": "."} if label == "the limit" else {"marker": "o"}
        axes.plot([totals[n] / n for n in users], [totals[n] for n in users], label=label, **style)  # type: ignore[arg-type]
    for users_count, total in curves[measurements[0].target].items():
        axes.annotate(f"{users_count} ", (total / users_count, total), ha="right", va="top", fontsize=8)
    axes.set(xlabel="tokens a second, each user", ylabel="tokens a second, in all", xlim=(0, None), ylim=(0, None))
    axes.legend()


def _roofline(axes: Axes, points: Iterable[_Point], ceilings: Ceilings) -> None:
    series = defaultdict(list)
    for label, flops, moved, seconds in points:
        flops = flops or moved  # work with no matrix arithmetic is drawn at one operation a byte
        series[label].append((flops / moved, flops / seconds / 1e12))
    ridge = ceilings.flops_per_second / ceilings.read_bytes_per_second
    intensities = [x for dots in series.values() for x, _ in dots]
    corners = [min([ridge, *intensities]) / 2, ridge, max([ridge, *intensities]) * 2]
    axes.loglog(
        corners, [min(x, ridge) * ceilings.read_bytes_per_second / 1e12 for x in corners], "k--", label="the limit"
    )
    for index, (label, dots) in enumerate(series.items()):
        axes.loglog(*zip(*dots, strict=True), "os^Dv"[index // 10 % 5], label=label)  # ten colours for each marker
    axes.set(xlabel="FLOPs a byte", ylabel="TFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    if len(series) > 8:
        axes.legend(fontsize=6, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(series) // 36)
    else:
        axes.legend(fontsize=8)


def _save(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(title, parse_math=False)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise TokenloomError(f"{path} cannot be written: {error}") from None
