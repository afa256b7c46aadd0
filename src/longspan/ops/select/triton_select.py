"""The selector's kernel schedule: score a chunk of queries on a panel of keys, then choose.

A panel holds as many keys as one program can choose among: GROUP * GROUP times the width of a list of winners. Longer
rows take several panels, whose winners are merged into those found so far.
"""

import importlib

import torch
from torch import Tensor

from longspan.device.launch import Series, ceil_div, target_of
from longspan.ops.select import configs
from longspan.ops.select.configs import GROUP
from longspan.ops.select.problem import Problem, allocated
from longspan.ops.select.triton_score import Scorer
from longspan.ops.select.triton_tasks import Workspace


def select(problem: Problem, ids: Tensor, scores: Tensor | None, backend: str) -> None:
    q, keys = problem.q, problem.k.shape[0]
    architecture, decoding = target_of(q.device).architecture, q.shape[0] <= configs.DECODE_QUERIES
    config = configs.config_for(architecture, q.element_size(), q.shape[2])
    tiles = config.decode if decoding else config.score
    width = configs.list_width(problem.topk)
    panel = min(GROUP * GROUP * width, ceil_div(keys, 1024) * 1024)

    # The parts of a row of the workspace, which `Workspace` describes.
    maxima_words = panel // GROUP if panel > GROUP * width else 0
    merge_words = width if keys > panel else 0
    row_words = allocated(4 * (panel + maxima_words + merge_words)) // 4
    step = problem.chunk_rows(4 * row_words)
    if tiles.queries < step < q.shape[0]:
        step -= step % tiles.queries
    words = q.new_empty((step, row_words), dtype=torch.float32)
    workspace = Workspace(words, panel, width, score_all=scores is not None)

    scorer = Scorer(problem, workspace, tiles, config.descriptors)
    choice = importlib.import_module(f"longspan.ops.select.{backend}_choose")
    options = choice.launch_options(width, decoding)
    options["num_warps"] = configs.CHOICE_WARPS.get(architecture, options["num_warps"])
    chooser = Series(choice.choose_kernel, q.device, **options)
    outputs = (ids, scores, width, maxima_words > 0, merge_words > 0)
    for first in range(0, q.shape[0], step):
        rows = min(step, q.shape[0] - first)
        for panel_start in range(0, keys, panel):
            scorer.run(first, rows, panel_start)
            chooser.launch(rows, *workspace.chunk(problem, first, panel_start), *outputs)
