"""The bundles that a run needs, and what a cluster lacks to hold them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cuco_ray import backends
from cuco_ray.config import Config
from cuco_ray.errors import InputError, SetupError
from cuco_ray.model.job import Job

Bundle = dict[str, float]


@dataclass(frozen=True)
class Layout:
    groups: int
    group: tuple[Bundle, ...]  # a bundle for each node of one evaluator group
    llm: Bundle | None  # for a server that the run starts
    nodes: tuple[str, ...] = ()  # Ray's id of the node for each bundle of the group; none: any

    @classmethod
    def of(cls, job: Job, config: Config, lone_gpus: int | None) -> "Layout":
        """`lone_gpus` is None on a cluster. Only on a lone machine do ranks share a GPU without being told to."""
        cluster, backend = config.cluster, backends.of(job)
        llm_gpus = config.llm.vllm.gpus if config.llm.scheme.on_gpus else 0
        local_ranks, rest = divmod(job.ranks, cluster.nodes_per_group)
        if rest:
            raise InputError(
                f"{job.ranks} ranks cannot be split evenly over cluster.nodes_per_group = {cluster.nodes_per_group}. "
                "Change it, or --ranks."
            )
        if cluster.gpus_per_node not in (None, 1, local_ranks):
            raise InputError(
                f"cluster.gpus_per_node is {cluster.gpus_per_node}, but a node has {local_ranks} of the {job.ranks} "
                f"ranks. Set it to {local_ranks}, or to 1 for ranks that share a GPU."
            )
        if cluster.nodes_per_group > 1 and not backend.spans_nodes:
            raise InputError(f"{job.workload.name} runs on one node only. Set cluster.nodes_per_group to 1.")

        if cluster.gpus_per_node or not backend.uses_gpus:
            gpus = cluster.gpus_per_node or 0
        else:
            gpus = 1 if lone_gpus is not None and lone_gpus - llm_gpus < local_ranks else local_ranks
        bundle: Bundle = {"CPU": 1, **({"GPU": gpus} if gpus else {}), **cluster.resources}
        return cls(cluster.groups, (bundle,) * cluster.nodes_per_group, {"GPU": llm_gpus} if llm_gpus else None)

    @property
    def cpus(self) -> int:
        return math.ceil(self.groups * sum(bundle["CPU"] for bundle in self.group))

    def describe_group(self) -> str:
        nodes = "one node" if len(self.group) == 1 else f"each of {len(self.group)} nodes"
        return f"{_in_words(self.group[0])} on {nodes}"

    def check_fit(self, nodes: Sequence[Mapping[str, float]]) -> None:
        """Raise SetupError unless nodes with these resources could hold everything at once."""
        free = [Counter(node) for node in nodes]
        needs = [(f"evaluator group {i + 1} of {self.groups}", self.group) for i in range(self.groups)]
        for name, bundles in [*needs, *([("the vLLM server", (self.llm,))] if self.llm else [])]:
            bundle = bundles[0]
            fitting = [node for node in free if all(node[kind] >= amount for kind, amount in bundle.items())]
            if len(fitting) < len(bundles):
                raise SetupError(self._shortfall(name, bundles, free))
            # A group across nodes takes the roomiest, so that later ones still find enough different nodes.
            fitting.sort(key=lambda node: (node["GPU"], node["CPU"]), reverse=len(bundles) > 1)
            for node in fitting[: len(bundles)]:
                node.subtract(bundle)

    def _shortfall(self, name: str, bundles: Sequence[Bundle], free: Sequence[Mapping[str, float]]) -> str:
        where = "one node" if len(bundles) == 1 else f"each of {len(bundles)} different nodes"
        left = Counter(_in_words({kind: node[kind] for kind in bundles[0]}) for node in free)
        have = "; ".join(f"{count} node{'s' * (count > 1)} with {words}" for words, count in left.most_common())
        cures = ["add nodes", "lower cluster.groups" * (self.groups > 1)]
        if bundles[0] is self.llm:
            cures.append("serve the model elsewhere and give its URL, since it cannot share an evaluator's GPU")
        elif "GPU" in bundles[0]:
            cures += ["set cluster.nodes_per_group and cluster.gpus_per_node to match", "use --backend sim"]
        return (
            f"The cluster has no room for {name}, which needs {_in_words(bundles[0])} on {where}. "
            f"What is left for it: {have}. To go on, {', or '.join(filter(None, cures))}."
        )


def _in_words(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {kind}" for kind, amount in resources.items())
