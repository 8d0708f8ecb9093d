"""torchvision's MobileNet Faster R-CNN with random weights, set up so that it proposes and detects boxes."""

import torch

PROPOSALS = 1000


def detector():
    """Returns the model, a list of one image, and the targets that training takes with it."""
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

    torch.manual_seed(0)
    model = fasterrcnn_mobilenet_v3_large_fpn(
        weights=None,
        weights_backbone=None,
        rpn_post_nms_top_n_train=PROPOSALS,
        rpn_post_nms_top_n_test=PROPOSALS,
        box_batch_size_per_image=PROPOSALS,
    )
    images = [torch.rand(3, 480, 640)]
    corners = torch.tensor([[40.0, 60, 200, 300], [250, 100, 600, 420], [300, 20, 380, 90]])
    # Until the batch norms have seen an image, the features fade to nothing and every score is a tie.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.backbone(model.transform(images)[0].tensors)
        # A trained classifier is sure of some boxes. This one would give each class about 1 in 91.
        model.roi_heads.box_predictor.cls_score.weight *= 20
    return model, images, [{"boxes": corners, "labels": torch.tensor([1, 2, 3])}]
