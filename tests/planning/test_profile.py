import json

import numpy as np
import pytest

import ggmlops as gg


@pytest.fixture(autouse=True)
def _small_copy(monkeypatch):
    monkeypatch.setattr("ggmlops.planning.profile._COPY_BYTES", 2**12)


def test_a_profile_has_each_launch_with_its_traffic(device):
    x = gg.new_tensor("f32", [16, 8], name="x")
    plan = gg.plan(gg.mul_mat(gg.tensor(np.ones((4, 16))), gg.relu(x * 2)), device, "error")
    plan.run(x=np.ones((8, 16)))
    first, *_, last = plan.profile(runs=1).launches
    assert (first.name, first.device, first.nbytes, first.flops) == ("SCALE+RELU", device, 1024, 0)
    assert (last.name, last.result, last.flops) == ("MUL_MAT", "f32[4,8]", 1024)


def test_a_profile_as_a_table_and_as_a_trace(gated, tmp_path):
    plan = gg.plan(gg.repeat_back(gg.tensor([1, 2, 3, 4], "f16") * 2, [2]), gated, "allow")
    profile = plan.profile(runs=1)
    assert [launch.name for launch in profile.launches] == ["SCALE", "copy", "REPEAT_BACK"]
    assert "3 launches" in str(profile)
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == [gated, "cpu-numba"]
    assert [event["tid"] for event in events if event["ph"] == "X"] == [0, 1, 1]


def test_a_profile_leaves_tensors_with_data_as_they_were(device):
    counter = gg.tensor([0.0])
    plan = gg.plan(gg.scale_bias_inplace(counter, 1, 1), device)
    plan.launch()
    plan.profile(runs=3)
    assert counter.numpy().tolist() == [1]
    assert plan.run().tolist() == [2]


def test_a_profile_needs_the_inputs():
    with pytest.raises(gg.GraphError, match="never set"):
        gg.plan(gg.new_tensor("f32", [2]) * 2).profile()
