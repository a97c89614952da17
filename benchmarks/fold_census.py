"""How many norms `fold` takes in real models, against `trust_example=True`, and how long it needs.

The models have random weights and statistics. Those of ultralytics and mmcv are left out if these are not installed.

Run: python benchmarks/fold_census.py [part of a name ...]
"""

import copy
import functools
import importlib.util
import sys
import time
import warnings

import timm
import torch
import torchvision
import transformers

import normkit
from normkit.analysis.checking import difference_between, outputs_of
from normkit.state import Example
from normkit.table import Table

LEAST_SHARE, MOST_SECONDS = 0.98, 3.0
TORCHVISION = """resnet50 resnext50_32x4d densenet121 mobilenet_v2 mobilenet_v3_large efficientnet_b0 regnet_y_400mf
    shufflenet_v2_x1_0 mnasnet1_0 googlenet vgg11_bn lraspp_mobilenet_v3_large"""
TIMM = """resnet26d seresnet50 ghostnet_100 repvgg_a0 mobileone_s0 mixnet_s rexnet_100 dla34 cspresnet50 hrnet_w18_small
    res2net50_26w_4s mobilevit_xs tf_efficientnetv2_b0 xception41 ese_vovnet19b_dw skresnet18 lcnet_100"""
TRANSFORMERS = """ResNet RegNet MobileNetV1 MobileNetV2 MobileViT EfficientNet Cvt SwiftFormer HGNetV2Backbone Detr
    RTDetrResNetBackbone"""
ULTRALYTICS = "yolov8n yolo11n yolov5n yolov9t yolov10n"


def of_torchvision(name):
    return torchvision.models.get_model(name, **{"weights_backbone": None} if "lraspp" in name else {})


def of_transformers(name):
    kind = getattr(transformers, name if "Backbone" in name else f"{name}Model")
    options = {
        "Detr": {
            "backbone_config": transformers.ResNetConfig(out_features=["stage4"]),
            "encoder_layers": 1,
            "decoder_layers": 1,
        },
        "EfficientNet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
    }
    return kind(kind.config_class(**options.get(name, {})))


def of_ultralytics(name):
    return importlib.import_module("ultralytics.nn.tasks").DetectionModel(f"{name}.yaml", verbose=False)


def of_mmcv(name):
    block = importlib.import_module("mmcv.cnn").ConvModule
    return torch.nn.Sequential(*[block(width, 8, 3, norm_cfg={"type": "BN"}) for width in (3, 8, 8)])


def builders():
    libraries = [(TORCHVISION, of_torchvision), (TIMM, timm.create_model), (TRANSFORMERS, of_transformers)]
    optional = {"ultralytics": (ULTRALYTICS, of_ultralytics), "mmcv": ("ConvModule", of_mmcv)}
    libraries += [library for package, library in optional.items() if importlib.util.find_spec(package)]
    return {name: functools.partial(build, name) for names, build in libraries for name in names.split()}


def count(build):
    """The norms folded by default and on trust, the seconds by default, the error on other input, and one reason."""
    torch.manual_seed(0)
    model, x, other = build().eval(), torch.randn(1, 3, 64, 64), Example.of(torch.randn(2, 3, 96, 96))
    for name, buffer in model.named_buffers():
        if "running_" in name:
            buffer.uniform_(*(0.8, 1.2) if "var" in name else (-0.1, 0.1))
    expected, trusted = outputs_of(model, other), normkit.fold(copy.deepcopy(model), (x,), trust_example=True).changed
    start = time.process_time()
    report = normkit.fold(model, (x,))
    seconds = time.process_time() - start
    reason = next((entry.detail for entry in report if entry.layer in trusted and not entry.changed), "")
    return len(report.changed), len(trusted), seconds, difference_between(expected, outputs_of(model, other)), reason


def main(patterns):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # so that the time of the process is that of the clock
    chosen = {name: build for name, build in builders().items() if not patterns or any(p in name for p in patterns)}
    counts = {name: count(build) for name, build in chosen.items()}
    folded, trusted, seconds, errors, _ = zip(*counts.values(), strict=True)
    rows = [[name, str(c[0]), str(c[1]), f"{c[2]:.1f}", f"{c[3]:.0e}", c[4]] for name, c in counts.items()]
    summary = f"{len(counts)} models: {sum(folded)} of {sum(trusted)} norms, in at most {max(seconds):.1f} s."
    print(Table(["model", "folded", "on trust", "seconds", "error", "why not"], rows, summary))
    return sum(folded) < LEAST_SHARE * sum(trusted) or max(seconds) > MOST_SECONDS or max(errors) > 1e-3


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
