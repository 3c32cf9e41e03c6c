"""Billing and storing the tensors of a pretrained checkpoint."""

import copy
import pickle

import pytest
import torch
from torch import nn

from cilbench.budgets.ledger import Category, sum_bytes
from cilbench.budgets.meter import measure
from cilbench.budgets.pretrained_weights import (
    MappedWeights,
    get_weights_path,
    is_byte_identical,
    open_weights,
    write_weights,
)
from cilbench.budgets.rules import RULES
from cilbench.errors import InputError
from tests.support.tiny_vit import get_tiny_vit_digest, make_tiny_vit

BACKBONE_BYTES = 4 * 300_096


@pytest.fixture
def network():
    return nn.Sequential(*make_tiny_vit().blocks)


def store(network, *, weight_type="fp32", encodes_pretrained=True, **attributes):
    return measure(
        {"network": network, **attributes},
        weight_type=weight_type,
        pretrained=open_weights(get_tiny_vit_digest()),
        encodes_pretrained=encodes_pretrained,
    )


def count_billed_bytes(snapshot, rule="exclude-pretrained"):
    return RULES[rule].count_billed_bytes(snapshot.ledger)


def get_last_matrix(network):
    return network[-2].layers[0].mlp.fc2.weight


def test_unchanged_tensors_are_billed_only_under_strict_and_are_never_copied(network):
    snapshot = store(network)
    assert (count_billed_bytes(snapshot), count_billed_bytes(snapshot, "strict")) == (0, BACKBONE_BYTES)
    content = pickle.dumps(snapshot)
    assert len(content) < BACKBONE_BYTES / 20
    restored = pickle.loads(content).restore()["network"]
    assert all(map(is_byte_identical, restored.parameters(), network.parameters()))


def test_one_element_edited_through_data_bills_the_whole_tensor(network):
    store(network)
    matrix = get_last_matrix(network).data
    matrix[-1, -1] = matrix[-1, -1].nextafter(torch.tensor(1.0))
    snapshot = store(network)
    assert count_billed_bytes(snapshot) == matrix.nbytes
    assert get_last_matrix(snapshot.restore()["network"]).equal(matrix)


def test_restored_copies_are_independent_of_each_other_and_of_the_checkpoint(network):
    snapshot = store(nn.ModuleList([network, copy.deepcopy(network)]))
    assert count_billed_bytes(snapshot, "strict") == 2 * BACKBONE_BYTES
    first, second = snapshot.restore()["network"]
    get_last_matrix(first).data.zero_()
    for other in (second, snapshot.restore()["network"][0], nn.Sequential(*make_tiny_vit().blocks)):
        assert get_last_matrix(other).any() and count_billed_bytes(store(other)) == 0


def test_a_copy_in_another_attribute_is_free(network):
    assert count_billed_bytes(store(network, teacher=copy.deepcopy(network)), "strict") == BACKBONE_BYTES


def test_a_memory_format_and_the_gradient_flag_are_restored(network):
    restored = store(network.to(memory_format=torch.channels_last).requires_grad_(False)).restore()["network"]
    for actual, expected in zip(restored.parameters(), network.parameters(), strict=True):
        assert actual.equal(expected) and actual.stride() == expected.stride() and not actual.requires_grad


def test_data_behind_a_pretrained_view_is_billed(network):
    matrix = get_last_matrix(network)
    matrix.data = torch.cat([matrix.data, torch.ones_like(matrix)])[: len(matrix)]
    assert count_billed_bytes(store(network)) == 2 * matrix.nbytes


def test_a_new_layer_that_equals_a_pretrained_tensor_is_billed():
    weights = open_weights(write_weights({"bias": torch.zeros(4), "weight": torch.ones(4)}))
    assert count_billed_bytes(measure({"norm": nn.LayerNorm(4)}, pretrained=weights)) == 32


def test_int8_encodes_pretrained_matrices_only_where_they_are_billed(network):
    vector_bytes = sum(parameter.nbytes for parameter in network.parameters() if parameter.ndim == 1)
    encoded = store(network, weight_type="int8")
    assert sum_bytes(encoded.ledger, Category.PRETRAINED) == vector_bytes
    assert count_billed_bytes(encoded, "strict") < 0.3 * BACKBONE_BYTES
    assert count_billed_bytes(store(network, weight_type="int8", encodes_pretrained=False)) == 0


def test_identity_is_by_bits():
    assert not is_byte_identical(torch.tensor([0.0]), torch.tensor([-0.0]))
    assert is_byte_identical(torch.tensor([torch.nan]), torch.tensor([torch.nan]))


def test_a_damaged_cache_file_is_refused_and_rewritten():
    tensors = {"weight": torch.rand(5)}
    path = get_weights_path(write_weights(tensors))
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match="delete the damaged file"):
        MappedWeights(path)
    write_weights(tensors)
    assert MappedWeights(path).make_loader()("weight").equal(tensors["weight"])
