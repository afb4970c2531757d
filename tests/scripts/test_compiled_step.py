"""The count of a step's memory traffic, on a program small enough to count by hand."""

from scripts.bench.compiled_step import count
from yalm_jax.parallel.hlo import Program

PROGRAM = """
%wrapped (stack: f32[4,10,20], right: f32[20,30]) -> f32[10,30] {
  %stack = f32[4,10,20] parameter(0)
  %right = f32[20,30] parameter(1)
  %left = f32[10,20] slice(%stack)
  ROOT %matmul = (f32[10,30], s8[4096]) custom-call(%left, %right), cfg={"lhs_contracting_dimensions":["1"]}
}

%sliced (whole: f32[4,10,20]) -> f32[10,20] {
  %whole = f32[4,10,20] parameter(0)
  ROOT %layer = f32[10,20] slice(%whole)
}

ENTRY %main (a: f32[4,10,20], b: f32[20,30]) -> f32[10,30] {
  %a = f32[4,10,20] parameter(0)
  %b = f32[20,30] parameter(1)
  %start = ((f32[4,10,20]), f32[10,20]) fusion-start(%a), calls=%sliced
  %done = f32[10,20] fusion-done(%start)
  ROOT %dynamic_slice_fusion = f32[10,30] fusion(%a, %b), calls=%wrapped
}
"""


def test_a_wrapped_matmul_is_the_librarys_and_an_asynchronous_slice_counts_once():
    counts = count(Program(PROGRAM))
    assert counts["gb_moved"] == 2 * 4 * 10 * 20 / 1e9
    assert counts["gb_in_libraries"] == 4 * (10 * 20 + 20 * 30 + 10 * 30) / 1e9
    assert (counts["matmul_tflop"], counts["kernels"]) == (2 * 10 * 20 * 30 / 1e12, 2)
