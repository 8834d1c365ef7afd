use paramesh_messages::{Adagrad, Adam, Declaration, Dtype, Ftrl, Optimizer, RowwiseAdagrad, Sgd};

use super::*;
use crate::table::tests::{Bench, declaration};

const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::Bf16];

fn optimizers() -> [Optimizer; 8] {
    [
        Sgd::new(0.1).weight_decay(0.01).into(),
        Sgd::new(0.1).momentum(0.9).into(),
        Sgd::new(0.1).momentum(0.9).nesterov(true).into(),
        Adagrad::new(0.1).lr_decay(0.1).initial_accumulator_value(0.5).into(),
        RowwiseAdagrad::new(0.1).weight_decay(0.01).into(),
        Adam::new(0.1).into(),
        Adam::new(0.1).weight_decay(0.1).decoupled_weight_decay(true).into(),
        Ftrl::new(0.1).l1(0.3).l2(0.1).into(),
    ]
}

/// Applies each of `steps` to one row that starts at `weights`. Returns the whole row's bits and the updates skipped.
fn train_as(
    dtype: Dtype,
    vectors: Vectors,
    optimizer: Optimizer,
    weights: &[f32],
    steps: &[Vec<f32>],
) -> (Vec<u32>, u64) {
    let mut bench = Bench::new(Declaration { optimizer, dtype, ..declaration(weights.len()) });
    bench.assign(&[9], weights);
    let skipped = steps.iter().map(|gradients| bench.push_with(vectors, &[9], gradients, 0.1)).sum();
    (bytemuck::pod_collect_to_vec(&bench.stored(9)), skipped)
}

fn train(vectors: Vectors, optimizer: Optimizer, weights: &[f32], steps: &[Vec<f32>]) -> (Vec<f32>, u64) {
    let (bits, skipped) = train_as(Dtype::F32, vectors, optimizer, weights, steps);
    (bytemuck::cast_vec(bits), skipped)
}

#[test]
fn every_vector_width_gives_the_scalar_bits() {
    let mut random = fastrand::Rng::with_seed(4);
    for (optimizer, dtype) in optimizers().into_iter().flat_map(|optimizer| DTYPES.map(|dtype| (optimizer, dtype))) {
        for dim in [1, 3, 4, 7, 8, 16, 21, 32, 64, 127] {
            let mut row = || Vec::from_iter((0..dim).map(|_| (random.f32() - 0.5) * 10f32.powi(random.i32(-42..4))));
            let (weights, steps) = (row(), Vec::from_iter((0..20).map(|_| row())));
            let bits = |vectors| train_as(dtype, vectors, optimizer, &weights, &steps);
            for vectors in Vectors::available() {
                assert_eq!(bits(vectors), bits(Vectors(Width::Scalar)), "{optimizer:?}, {dtype:?}, {dim}, {vectors:?}");
            }
        }
    }
}

#[test]
fn two_updates_give_the_textbook_values() {
    // A weight of 1 gets the gradients 2 and then -1, with a learning rate of 0.1.
    let adam_second = 0.1 * (0.08 / 0.19) / (0.004_996f64 / 0.001_999).sqrt();
    let ftrl_first = (18.0 - 0.3) / 30.1;
    let expected = [
        0.799 - 0.1 * (-1.0 + 0.00799),
        0.8 - 0.1 * 0.8,
        0.62 - 0.1 * (-1.0 + 0.9 * 0.8),
        1.0 - 0.2 / 4.5f64.sqrt() + 0.1 / 1.1 / 5.5f64.sqrt(),
        0.9 + 0.0991 / (2.01f64 * 2.01 + 0.991 * 0.991).sqrt(),
        0.9 - adam_second,
        0.89 * 0.99 - adam_second,
        (19.0 + (5f64.sqrt() - 2.0) * 10.0 * ftrl_first - 0.3) / ((1.0 + 5f64.sqrt()) * 10.0 + 0.1),
    ];
    for (optimizer, expected) in optimizers().into_iter().zip(expected) {
        let (row, _) = train(Vectors::best(), optimizer, &[1.0; 9], &[vec![2.0; 9], vec![-1.0; 9]]);
        assert!(
            row[..9].iter().all(|&weight| (f64::from(weight) - expected).abs() < 1e-6),
            "{optimizer:?}: {row:?}, not {expected}"
        );
    }
}

#[test]
fn an_update_that_would_not_be_finite_leaves_the_whole_row_alone() {
    for (optimizer, dtype) in optimizers().into_iter().flat_map(|optimizer| DTYPES.map(|dtype| (optimizer, dtype))) {
        let train = |vectors, optimizer, weights, steps: &[_]| train_as(dtype, vectors, optimizer, weights, steps);
        let places = [(21, 0), (21, 17), (21, 20), (8, 3), (16, 15), (32, 0), (40, 39)];
        for (vectors, (dim, column)) in
            Vectors::available().into_iter().flat_map(|vectors| places.map(|place| (vectors, place)))
        {
            let (weights, mut poisoned) = (&[0.5; 40][..dim], vec![1.0; dim]);
            poisoned[column] = f32::INFINITY;
            let (before, _) = train(vectors, optimizer, weights, &[vec![1.0; dim]]);
            assert_eq!(train(vectors, optimizer, weights, &[vec![1.0; dim], poisoned]), (before, 1), "{optimizer:?}");
        }
    }
}

#[test]
fn the_first_non_finite_value_is_found() {
    let mut values = vec![f32::MAX; 100];
    assert_eq!(first_non_finite(&values), None);
    for (at, bad) in [(99, f32::NAN), (40, f32::NEG_INFINITY), (0, f32::INFINITY)] {
        values[at] = bad;
        assert_eq!(first_non_finite(&values), Some(at));
    }
}

#[test]
fn rows_of_every_length_are_copied_whole() {
    for len in 0..40 {
        let (from, mut to) = (Vec::from_iter(1..=len), vec![0; len]);
        copy_row(&mut to, &from);
        assert_eq!(to, from);
    }
}
