"""Inference beside ONNX Runtime's CPU kernels, in float32. Run: python benchmarks/onnx_runtime.py

Each contestant runs on its own for a while, since the idle threads of either pool spin and would slow the other.
ONNX Runtime reads and writes bound buffers, so it neither copies nor allocates.
"""

import time

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import normkit
from normkit.lab.bench.timing import hardware, median_times, pin_allocator
from normkit.table import Table

CPU = torch.device("cpu")
CASES = [
    ("LayerNormalization", normkit.LayerNorm(768), (4096, 768)),
    ("LayerNormalization", normkit.LayerNorm(768), (1, 768)),
    ("RMSNormalization", normkit.RMSNorm(4096, 1e-5), (1024, 4096)),
    ("RMSNormalization", normkit.RMSNorm(4096, 1e-5), (1, 4096)),
    ("InstanceNormalization", normkit.InstanceNorm2d(64, affine=True), (4, 64, 128, 128)),
    ("InstanceNormalization", normkit.InstanceNorm2d(64, affine=True), (1, 64, 8, 8)),
]


def in_onnx_runtime(operator, layer, x, y):
    weights = [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in layer.state_dict().items()]
    node = helper.make_node(operator, ["x", *layer.state_dict()], ["y"])
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)] for name in "xy"]
    model = helper.make_model_gen_version(
        helper.make_graph([node], operator, *ends, weights), opset_imports=[helper.make_opsetid("", 23)]
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x.numpy())
    binding.bind_output("y", "cpu", 0, y.numpy().dtype, tuple(y.shape), y.data_ptr())
    return lambda: session.run_with_iobinding(binding)


@torch.no_grad()
def main():
    pin_allocator()
    rows = []
    for operator, layer, shape in CASES:
        x, y = torch.randn(shape), torch.empty(shape)
        calls = {"normkit": lambda layer=layer, x=x: layer(x), "runtime": in_onnx_runtime(operator, layer, x, y)}
        times = {name: [] for name in calls}
        for name in [*calls] * 5:
            time.sleep(0.3)
            times[name].append(median_times({name: calls[name]}, CPU, 0.2)[name])
        torch.testing.assert_close(layer(x), y, rtol=1e-4, atol=1e-4)
        ours, theirs = (sorted(times[name])[2] * 1e6 for name in calls)
        rows.append(
            [
                type(layer).__name__,
                "×".join(map(str, shape)),
                f"{ours:.1f} µs",
                f"{theirs:.1f} µs",
                f"{theirs / ours:.2f}×",
            ]
        )
    print(
        Table(
            ["layer", "shape", "normkit", "ONNX Runtime", "speed-up"],
            rows,
            f"{hardware(CPU)}, onnxruntime {onnxruntime.__version__}",
        )
    )


if __name__ == "__main__":
    main()
