"""Batches with an image in each document, for the multimodal families."""

import torch

IMAGE, PATCHES = 63, 4  # the id of an image's tokens; the patches along its side, which are merged in twos


def with_images(family, before, after=14):
    """A row for each count of text tokens `before` its image, padded on the left."""
    generator, rows = torch.Generator().manual_seed(0), len(before)
    size = 6 if family == "hy_v4_vl" else 4  # there each line of an image ends in one more token
    ids = torch.stack([torch.randperm(60, generator=generator)[: max(before) + size + after] for _ in before])
    ids[:, max(before) : max(before) + size] = IMAGE
    mask = (torch.arange(ids.shape[1]) >= max(before) - torch.tensor(before)[:, None]).long()
    batch = {"input_ids": ids, "attention_mask": mask}
    pixels = torch.randn(rows, 3, 2 * PATCHES, 2 * PATCHES, generator=generator)
    if family == "mistral_large4":
        return batch | {"pixel_values": pixels, "image_sizes": torch.tensor([pixels.shape[2:]] * rows)}
    batch |= {"pixel_values": pixels.view(-1, 12), "image_grid_thw": torch.tensor([[1, PATCHES, PATCHES]] * rows)}
    return batch | ({"mm_token_type_ids": (ids == IMAGE).int()} if family == "hy_v4_vl" else {})


def labelled(batch):
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return batch | {"labels": ids.where((mask.cumsum(1) > 1) & (ids != IMAGE), -100)}


def without_key_biases(found):
    """A softmax ignores a bias on its keys, so that gradient is rounding alone."""
    return {name: x for name, x in found.items() if not name.endswith("k_proj.bias")}
