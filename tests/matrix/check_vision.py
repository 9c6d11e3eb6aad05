from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from torchvision import models

from tests.support import assert_holds, replay

TIMM = (
    "resnet18 convnext_atto efficientnet_b0 mobilenetv3_small_050 regnety_002 "
    "deit_tiny_patch16_224 swin_tiny_patch4_window7_224 "
    "mixer_s32_224 maxvit_tiny_rw_224 eva02_tiny_patch14_224"
)
BUILDERS = {name: partial(timm.create_model, name) for name in TIMM.split()} | {
    "resnet50": models.resnet50,
    "vit_b_16": models.vit_b_16,
    "swin_t": models.swin_t,
    "faster_rcnn": partial(
        models.detection.fasterrcnn_resnet50_fpn, weights_backbone=None, min_size=224, num_classes=3
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_vision(graph_snapshot, name):
    torch.backends.mha.set_fastpath_enabled(False)
    model, images = BUILDERS[name]().eval(), torch.rand(1, 3, 224, 224)
    inputs = list(images) if name == "faster_rcnn" else images
    with torch.no_grad():
        graph = graph_snapshot(model, inputs)
        # torchvision's `batched_nms` chooses its method by the device.
        gaps = {Path(gap.source[0]).name for gap in graph.gaps}
        assert gaps == ({"boxes.py"} if name == "faster_rcnn" else set())
        assert_holds(replay(graph)(model, inputs), model(inputs))
