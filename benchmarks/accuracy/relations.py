"""Link prediction on the UMLS knowledge graph."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.nn import RGCNConv

import mpcompile
from benchmarks.accuracy.task import MODELS, Task, read_tensors, run_optimizer_step, train_with_model_selection

ENTITIES, RELATIONS = 135, 92
HIDDEN, BASES = 32, 8
ROUNDS, STEPS = 4, 40
TARGETS, NEGATIVES = 1024, 15


class PygRGCN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(ENTITIES, HIDDEN)
        self.conv1, self.conv2 = (RGCNConv(HIDDEN, HIDDEN, RELATIONS, BASES) for _ in range(2))
        self.R = nn.Parameter(nn.init.xavier_uniform_(torch.empty(RELATIONS, HIDDEN)))

    def forward(self, entity: Tensor, edges: Tensor, edge_type: Tensor, queries: Tensor, query_type: Tensor) -> Tensor:
        h = self.conv2(self.conv1(self.embed(entity), edges, edge_type).relu(), edges, edge_type)
        subjects, objects = (h.index_select(0, end) for end in queries)
        return (subjects * self.R.index_select(0, query_type) * objects).sum(-1)


def train_link_predictor(model: nn.Module, file: Path, seed: int) -> float:
    """Trains `model` on UMLS and returns its filtered mean reciprocal rank on the test split.

    `file` holds each triple in both directions, so both subjects and objects are ranked.
    """
    umls, generator = read_tensors(file), torch.Generator().manual_seed(seed)
    edge_index, edge_type, entities = umls["edge_index"], umls["edge_type"], torch.arange(ENTITIES)
    training, validation, test = (umls[f"{split}_mask"].nonzero()[:, 0] for split in ("train", "val", "test"))
    is_triple = torch.zeros(ENTITIES, RELATIONS, ENTITIES, dtype=torch.bool)
    is_triple[edge_index[0], edge_type, edge_index[1]] = True
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def score_candidates(message_edges: Tensor, query_edges: Tensor, candidates: Tensor) -> Tensor:
        """Returns the scores of `candidates`, which has one row of object entities for each of `query_edges`.

        Messages pass only along `message_edges`.
        """
        rows = query_edges.repeat_interleave(candidates.shape[1])
        queries = torch.stack([edge_index[0, rows], candidates.flatten()])
        return model(entities, edge_index[:, message_edges], edge_type[message_edges], queries, edge_type[rows]).view(
            candidates.shape
        )

    def run_rounds() -> Iterator[None]:
        for _ in range(ROUNDS):
            for _ in range(STEPS):
                query_edges, message_edges = training[torch.randperm(len(training), generator=generator)].tensor_split(
                    [TARGETS]
                )
                negatives = torch.randint(ENTITIES, (TARGETS, NEGATIVES), generator=generator)
                logits = score_candidates(
                    message_edges, query_edges, torch.column_stack([edge_index[1, query_edges], negatives])
                )
                run_optimizer_step(optimizer, -F.log_softmax(logits, 1)[:, 0].mean())
            yield

    @torch.no_grad()
    def compute_reciprocal_rank(query_edges: Tensor) -> float:
        logits_per_entity = score_candidates(training, query_edges, entities.expand(len(query_edges), -1))
        is_lower = logits_per_entity < logits_per_entity.gather(1, edge_index[1, query_edges, None])
        return float(
            (1 / (1 + (~is_lower & ~is_triple[edge_index[0, query_edges], edge_type[query_edges]]).sum(1))).mean()
        )

    train_with_model_selection(model, run_rounds(), lambda: -compute_reciprocal_rank(validation))
    return compute_reciprocal_rank(test)


RGCN = Task(
    "R-GCN on UMLS",
    "filtered MRR",
    "umls.npz",
    3,
    train_link_predictor,
    {"mpcompile": lambda: mpcompile.load(MODELS / "rgcn.mp").RGCN(ENTITIES, RELATIONS, HIDDEN, BASES), "pyg": PygRGCN},
)
