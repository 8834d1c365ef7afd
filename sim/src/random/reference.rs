//! The reference oracle: a synchronous run's writes, and what a plain single-threaded loop makes of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use paramesh::{Adagrad, Adam, Consistency, Init, Job, Reduce, Result, Sgd, Table};
use paramesh_messages::{Declaration, Shape, TableDef, TableId, mix};
use paramesh_tables::{Arena, Rows};

use crate::Sim;

pub struct Reference {
    declared: Declaration,
    /// By step, and then by rank.
    pub writes: Vec<Vec<Writes>>,
    pub keys: Vec<u64>,
    /// The weights of all the keys before each step, and after the last.
    weights: Vec<Vec<f32>>,
}

#[derive(Default)]
pub struct Writes {
    pub removed: Vec<u64>,
    pub assigned: (Vec<u64>, Vec<f32>),
    pub pushes: Vec<(Vec<u64>, Vec<f32>)>,
    pub lr: f32,
}

impl Reference {
    pub fn new(sim: &Sim, steps: u64, workers: u32) -> Reference {
        let (dim, keys) = (sim.draw(1..6) as usize, Vec::from_iter((0..sim.draw(4..60)).map(mix)));
        let optimizers = [Sgd::new(0.1).momentum(0.9).into(), Adagrad::new(0.1).into(), Adam::new(0.1).into()];
        let declared = Declaration {
            optimizer: optimizers[sim.draw(0..3) as usize],
            init: Init::Normal { mean: 0.0, std: 1.0 },
            consistency: Consistency::Sync,
            reduce: if sim.one_in(2) { Reduce::Sum } else { Reduce::Mean },
            ..Declaration::new("model", Shape::Table { dim })
        };
        let some_keys = |most| Vec::from_iter((0..sim.draw(0..most)).filter_map(|_| sim.pick(&keys)));
        let rows = |most| {
            let keys = some_keys(most);
            let values = (0..keys.len() * dim).map(|_| sim.draw(0..1 << 24) as f32 / 1e6 - 8.0).collect();
            (keys, values)
        };
        let writes = |step: u64| Writes {
            removed: if sim.one_in(6) { some_keys(6) } else { Vec::new() },
            assigned: if sim.one_in(8) { rows(4) } else { Default::default() },
            pushes: (0..if sim.one_in(60) { 12 } else { sim.draw(1..5) / 2 }).map(|_| rows(16)).collect(),
            lr: 1.0 / (step + 2) as f32,
        };
        let writes = (0..steps).map(|step| (0..workers).map(|_| writes(step)).collect()).collect();
        let mut reference = Reference { declared, writes, keys, weights: Vec::new() };
        reference.weights = reference.replay();
        reference
    }

    fn replay(&self) -> Vec<Vec<f32>> {
        let dim = self.declared.width();
        let (mut arena, mut updates) = (Arena::default(), 0);
        let mut table = Rows::new(Arc::new(TableDef { id: TableId(0), salt: 0, declared: self.declared.clone() }), 0);
        let read = |table: &Rows, arena: &Arena| {
            let (mut addresses, mut weights) = (Vec::new(), vec![0.0; self.keys.len() * dim]);
            table.find(arena, &self.keys, 0, &mut addresses);
            table.read(arena, &self.keys, &addresses, false, &mut weights);
            weights
        };
        let add = |sums: &mut BTreeMap<u64, Vec<f32>>, key: u64, row: &[f32]| {
            sums.entry(key)
                .and_modify(|sum| sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value))
                .or_insert(row.into());
        };
        let mut history = vec![read(&table, &arena)];
        for ranks in &self.writes {
            let mut total = BTreeMap::new();
            for Writes { removed, assigned, pushes, .. } in ranks {
                removed.iter().for_each(|&key| _ = table.remove(&mut arena, key));
                let mut addresses = Vec::new();
                table.claim(&mut arena, &assigned.0, 0, &mut addresses);
                table.assign(&mut arena, &addresses, &assigned.1, dim);
                let mut of_rank = BTreeMap::new();
                for (keys, gradients) in pushes {
                    let mut of_push = BTreeMap::new();
                    keys.iter().zip(gradients.chunks(dim)).for_each(|(&key, row)| add(&mut of_push, key, row));
                    of_push.iter().for_each(|(&key, row)| add(&mut of_rank, key, row));
                }
                of_rank.iter().for_each(|(&key, row)| add(&mut total, key, row));
            }
            if ranks.iter().any(|writes| !writes.pushes.is_empty()) {
                updates += 1;
                let divisor = if self.declared.reduce == Reduce::Mean { ranks.len() as f32 } else { 1.0 };
                let (mut addresses, gradients) =
                    (Vec::new(), Vec::from_iter(total.values().flatten().map(|sum| sum / divisor)));
                table.claim(&mut arena, &Vec::from_iter(total.into_keys()), 0, &mut addresses);
                table.update(&mut arena, &addresses, &gradients, ranks[0].lr, updates);
            }
            history.push(read(&table, &arena));
        }
        history
    }

    pub async fn open(&self, job: &Job) -> Result<Table> {
        let Declaration { name, optimizer, init, consistency, reduce, .. } = &self.declared;
        job.table(name)
            .dim(self.declared.width())
            .optimizer(*optimizer)
            .init(*init)
            .consistency(*consistency)
            .reduce(*reduce)
            .await
    }

    /// Checks that the table has the loop's bits after `step` steps (REPEAT).
    pub async fn check(&self, sim: &Sim, table: &Table, step: u64) -> Result<()> {
        let (pulled, expected) = (table.pull(&self.keys).await?, &self.weights[step as usize]);
        if let Some(at) =
            pulled.iter().zip(expected).position(|(pulled, expected)| pulled.to_bits() != expected.to_bits())
        {
            let key = self.keys[at / self.declared.width()];
            sim.fail(format!(
                "REPEAT: after {step} steps key {key} has {}, and the reference {}",
                pulled[at], expected[at]
            ));
        }
        Ok(())
    }
}
