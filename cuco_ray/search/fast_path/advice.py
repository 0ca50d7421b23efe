"""What `analyze` says: the calls that move data, and which fusion rule fits each or what prevents it."""

from cuco_ray.frontends.cuda.analysis import Analysis, Call, analyze
from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.model import graph
from cuco_ray.model.workload import Workload
from cuco_ray.search.fast_path.fusion import Finding, findings_of, plan


class Advice(Analysis):
    rules: tuple[str, ...] = ()  # those that fit
    fusion: tuple[Finding, ...] = ()

    def __str__(self) -> str:
        lines = ["", "Fusion:", *(f"  {finding}" for finding in self.fusion)] if self.fusion else []
        return "\n".join([super().__str__(), *lines])


def of_source(source: str) -> Advice:
    return _advice(analysis := analyze(source), findings_of(source) if analysis.calls else ())


def of_workload(workload: Workload, ranks: int) -> Advice:
    analysis = analyze(workload.baseline)
    if workload.step_graph:  # its baseline is generated, so the lines that matter are the function's
        variant = workload.step_graph.variant(workload.largest_dims("default", ranks) | {"rank": 0})
        exchanges = [node for node in variant.nodes if isinstance(node, graph.Exchange)]
        analysis = Analysis(calls=tuple(_call(variant, node, each) for node in exchanges for each in node.transfers))
    return _advice(analysis, plan(workload, "lsa", ranks).findings)


def _advice(analysis: Analysis, findings: tuple[Finding, ...]) -> Advice:
    rules = tuple(dict.fromkeys(finding.rule for finding in findings if finding.fits))
    return Advice(calls=analysis.calls, warnings=analysis.warnings, rules=rules, fusion=findings)


def _call(variant: graph.Variant, node: graph.Exchange, transfer: graph.Transfer) -> Call:
    send, recv = (view.buffer if view else "" for view in (transfer.send, transfer.recv))
    return Call(
        op=next(name for name, operation in OPERATIONS.items() if operation.method == transfer.op),
        line=min(node.lines, default=0),
        send=send,
        recv=recv,
        count=transfer.count,
        dtype=variant.buffers[send or recv].dtype,
        reduction=transfer.reduction,
        peer=transfer.peer,
        reads=(send,) if send else (),
        writes=(recv,) if recv else (),
    )
