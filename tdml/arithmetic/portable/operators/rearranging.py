"""Operators that move values, and compute none."""

from tdml.arithmetic.portable.table import exact

exact("""
    getitem choose alias atleast_1d atleast_2d atleast_3d cat chunk clone column_stack concat
    concatenate contiguous detach flatten flip fliplr flipud hstack lift_fresh_copy mH moveaxis
    movedim mT narrow numpy_T permute ravel reshape reshape_as roll rot90 select slice split
    split_with_sizes squeeze stack swapaxes swapdims t tensor_split transpose tril triu unbind
    unflatten unsafe_chunk unsqueeze view view_as vstack adjoint matrix_H
""")
