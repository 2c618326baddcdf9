import pytest
import torch

from minimax_plugin import BlockIds, Layout


def test_a_view_shares_memory_and_follows_the_declaration_not_the_shape():
    tensor = torch.arange(8, dtype=torch.int32).view(2, 2, 2)
    ids = BlockIds(tensor, Layout.HEAD_MAJOR)
    assert ids.view(Layout.HEAD_MAJOR) is tensor
    assert ids.view(Layout.TOKEN_MAJOR)[0].tolist() == [[0, 1], [4, 5]]
    assert ids.view(Layout.TOKEN_MAJOR).data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize("row", [[2, 1, -1], [1, 1, 2], [-1, 0, 1], [0, -1, 3], [0, 1, -2]])
def test_validate_names_the_wrong_row(row):
    tensor = torch.tensor([[[0, 5, 9], [3, -1, -1], [-1, -1, -1]]], dtype=torch.int32)
    ids = BlockIds(tensor, Layout.HEAD_MAJOR)
    ids.validate()
    tensor[0, 1] = torch.tensor(row)
    with pytest.raises(ValueError, match="token 1, head 0"):
        ids.validate()


def test_bad_arguments():
    tensor = torch.zeros(1, 1, 1, dtype=torch.int32)
    with pytest.raises(TypeError, match=r"Layout\.HEAD_MAJOR or"):
        BlockIds(tensor, "head_major")
    with pytest.raises(TypeError, match=r"Layout\.HEAD_MAJOR or"):
        BlockIds(tensor, Layout.HEAD_MAJOR).view(0)
    with pytest.raises(TypeError, match="int32"):
        BlockIds(tensor.long(), Layout.HEAD_MAJOR)
    with pytest.raises(ValueError, match="got shape"):
        BlockIds(tensor[0], Layout.HEAD_MAJOR)
