"""Says in plain words which of a model's results an error damages, and from which token on."""

from dataclasses import dataclass

from patchstack.audit.damage import Weights, first_damage
from patchstack.audit.launch import Launch
from patchstack.audit.report import Report
from patchstack.audit.sampling import thinned


@dataclass(frozen=True)
class Damage:
    """`batch_row` and `token` count from 0, and are None where the place could not be told."""

    results: list[str]  # Of "outputs" and "gradients". It is empty where the run stops with an error.
    batch_row: int | None
    token: int | None
    text: str


def damage_in(report: Report, launches: list[Launch], steps: Weights | None, batch: int, seqlen: int) -> Damage | None:
    if not report.errors:
        return None
    if refused := [finding.kernel for finding in report.errors if finding.kind == "grid-limit"]:
        text = f"CUDA refuses to launch {refused[0]} at this shape, so the run stops with an error and gives no result."
        return Damage([], None, None, text)
    wrapping = {finding.kernel for finding in report.errors}
    harmful = [launch for launch in thinned(launches) if launch.kernel in wrapping]
    in_forward = any(not launch.in_backward for launch in harmful)
    position = first_damage((each for each in harmful if each.in_backward != in_forward), steps) if steps else None
    row, token = divmod(position, seqlen) if position is not None else (None, None)
    trains = any(launch.in_backward for launch in launches)
    if in_forward:
        results = ["outputs", "gradients"] if trains else ["outputs"]
        text = f"The layer's output is wrong {_place(row, token, batch)}, and so is whatever is computed from it: "
        text += "the loss and every gradient." if trains else "later layers, the logits and the tokens decoded next."
    else:
        results, token = ["gradients"], None
        where = f" in batch row {row:,}, and may be in later rows" if row is not None and batch > 1 else ""
        text = "" if report.not_analysed else "The outputs and the loss are right. "
        text += f"The gradient of the layer's input is wrong{where}."
        text += " So are the gradients of its weights and of every earlier layer."
    if report.not_analysed:
        text += " What was not analysed may do more damage, and earlier."
    return Damage(results, row, token, f"{text} A wrapped address can also crash the run, or overwrite another tensor.")


def _place(row: int | None, token: int | None, batch: int) -> str:
    if row is None or token is None:
        return "in places that could not be told"
    if batch == 1:
        return f"from token {token:,} on (counting from 0)"
    start = f"from token {token:,} of batch row {row:,}" if token else f"from the start of batch row {row:,}"
    return f"{start} (counting from 0)" + (", and may be in every later row" if row < batch - 1 else "")
