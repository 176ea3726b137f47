//! The buffers of a step, and the ways to take a batch through a network.

use std::ops::Range;

use smallvec::SmallVec;

use super::division::Division;
use super::grid::Grid;
use super::pass::{Pass, Stage};
use super::sparse::Lines;
use super::{Batch, Inputs, Loss, Network, activation, gradient};
use crate::runtime::memory::Aligned;
use crate::runtime::parallel::Disjoint;
use crate::{Poll, Result};

/// One slice's part of a level. A grid that no pass needs has no rows.
pub(super) struct Level {
    pub units: Range<usize>,
    pub values: Grid,
    /// The slopes of the level's transforms.
    pub slopes: Grid,
    /// The slopes of the loss in what those transforms were given.
    pub errors: Grid,
    /// This slice's terms of the values and of the errors, if the slices add them up.
    pub terms: [Grid; 2],
}

pub(super) struct Slice {
    pub levels: Vec<Level>,
    /// For each layer, the factor of its gradient that runs along its rows of weights, turned.
    /// A layer that is frozen has none, and nor has one whose rows would leave a vector mostly empty.
    pub turned: Vec<Option<Grid>>,
    /// Each row's weighted loss, and its weight.
    pub losses: Grid,
}

/// What a network needs to take batches of some size, besides its weights. Larger batches than
/// suit the cache go through in parts.
pub struct Workspace {
    pub(super) network: Network,
    pub(super) division: Division,
    pub(super) slices: Vec<Slice>,
    /// The lowest level whose errors are needed. Past the last, there is no backward pass.
    pub(super) lowest: usize,
    /// The rows and the columns of sparse inputs.
    pub(super) sparse: Option<[Lines; 2]>,
    /// The number of rows whose values and errors the grids hold.
    pub(super) rows: usize,
    /// The gradient, while that of a batch in parts waits for the update.
    pub(super) stored: Vec<Aligned<f32>>,
    pub(super) is_stored: bool,
    /// Each share's sum of the squares of its weights.
    pub(super) squares: Vec<f64>,
}

impl Workspace {
    /// For training every layer.
    pub fn new(network: Network, batch_size: usize, is_sparse: bool) -> Result<Self> {
        Self::down_to(network, batch_size, is_sparse, 1)
    }

    /// For outputs and losses alone.
    pub fn forward_only(network: Network, batch_size: usize, is_sparse: bool) -> Result<Self> {
        Self::down_to(network, batch_size, is_sparse, usize::MAX)
    }

    /// With a backward pass that ends at level `lowest`. Layer i needs level i + 1 for its gradient,
    /// and the inputs' own gradient needs level 0.
    pub fn down_to(
        network: Network,
        batch_size: usize,
        is_sparse: bool,
        lowest: usize,
    ) -> Result<Self> {
        crate::runtime::check_environment()?;
        network.assert_chain();
        let (last, first) = (network.layers.len(), &network.layers[0]);
        assert!(!is_sparse || network.first.is_empty() && !first.is_transposed && lowest > 0);
        let division = Division::new(&network, batch_size, is_sparse, lowest <= last);
        let slice = |slice| {
            let units = |level| division.units(&network, slice, level);
            let level = |at: usize| {
                let grid =
                    |is_used| Grid::new(usize::from(is_used) * division.rows, units(at).len());
                let (goes_back, is_summed) = (at >= lowest, division.is_summed(at));
                Ok(Level {
                    units: units(at),
                    values: grid(at > 0 || !is_sparse)?,
                    slopes: grid(goes_back && activation::needs_slopes(network.transforms(at)))?,
                    errors: grid(goes_back || at == last)?,
                    terms: [grid(is_summed && at > 0)?, grid(is_summed && goes_back && at < last)?],
                })
            };
            let turned = |at: usize| {
                let along = units(at + usize::from(!network.layers[at].is_transposed));
                let is_wide =
                    (is_sparse && at == 0) || !gradient::is_narrow(along.len(), division.rows);
                (at + 1 >= lowest && is_wide)
                    .then(|| Grid::new(along.len(), division.rows))
                    .transpose()
            };
            Ok(Slice {
                levels: (0..=last).map(level).collect::<Result<_>>()?,
                turned: (0..last).map(turned).collect::<Result<_>>()?,
                losses: Grid::new(division.rows, 2)?,
            })
        };
        Ok(Self {
            slices: (0..division.slices).map(slice).collect::<Result<_>>()?,
            squares: vec![0.0; division.slices * division.shares],
            sparse: is_sparse.then(Default::default),
            network,
            division,
            lowest,
            rows: 0,
            stored: Vec::new(),
            is_stored: false,
        })
    }

    /// The network that it was made for.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Takes each part of the batch from stage `first` to `last`, and then calls `finish` with the
    /// position of its first row. `out` gets the rows that the last stage leaves.
    fn walk(
        &mut self,
        (weights, batch): (&[&[f32]], &Batch),
        stages: [Stage; 2],
        out: Option<&mut [f32]>,
        poll: Poll,
        mut finish: impl FnMut(&Self, usize),
    ) -> Result<Loss> {
        self.network.assert_fits(|array| weights[array].len());
        let (out, mut loss) = (out.map(Disjoint::new), Loss::default());
        self.rows = 0;
        for (index, rows) in batch.rows.chunks(self.division.rows).enumerate() {
            if index > 0 {
                poll()?;
            }
            match (&batch.inputs, &mut self.sparse) {
                (Inputs::Dense(_), None) => {}
                (Inputs::Sparse(matrix), Some([by_row, by_column])) => {
                    by_row.gather(matrix, rows, self.network.width(0))?;
                    if self.lowest == 1 {
                        by_column.transpose(by_row, self.network.width(0))?;
                    }
                }
                _ => panic!("the workspace is for the other kind of inputs"),
            }
            self.rows = rows.len();
            let (first_row, batch) = (index * self.division.rows, &Batch { rows, ..*batch });
            loss += Pass { work: self, weights, batch, first_row, out: out.as_ref() }.run(stages);
            finish(self, first_row);
        }
        Ok(loss)
    }

    /// Fills `out` with the outputs, row by row.
    pub fn outputs(
        &mut self,
        weights: &[&[f32]],
        batch: &Batch,
        out: &mut [f32],
        poll: Poll,
    ) -> Result<()> {
        let stages = [Stage::Forward(0), Stage::Forward(self.network.layers.len())];
        self.walk((weights, batch), stages, Some(out), poll, |_, _| {}).map(drop)
    }

    /// The batch's loss.
    pub fn loss(&mut self, weights: &[&[f32]], batch: &Batch, poll: Poll) -> Result<Loss> {
        self.walk((weights, batch), [Stage::Forward(0), Stage::Loss], None, poll, |_, _| {})
    }

    /// Also works out the gradient, which is laid out like the weights. Each array of it that is
    /// given gets its part, added to what it holds if it says so. `inputs` gets the inputs' own
    /// gradient, row by row.
    pub fn gradient(
        &mut self,
        weights: &[&[f32]],
        batch: &Batch,
        gradient: &mut [Option<(&mut [f32], bool)>],
        inputs: Option<&mut [f32]>,
        poll: Poll,
    ) -> Result<Loss> {
        assert!(self.lowest <= self.network.layers.len() && (inputs.is_none() || self.lowest == 0));
        if batch.rows.is_empty() {
            let replaced = gradient.iter_mut().flatten().filter(|(_, adds)| !adds);
            replaced.for_each(|(array, _)| array.fill(0.0));
        }
        let first = match batch.has_outputs && batch.rows.len() == self.rows {
            true => Stage::Loss,
            false => Stage::Forward(0),
        };
        let stages = [first, Stage::Backward(self.lowest)];
        let store = |work: &Self, first_row| work.store_gradient(gradient, first_row > 0);
        self.walk((weights, batch), stages, inputs, poll, store)
    }

    /// Returns the batch's loss, and leaves what [`update`](Self::update) needs.
    pub fn backward(&mut self, weights: &[&[f32]], batch: &Batch, poll: Poll) -> Result<Loss> {
        assert!(self.lowest == 1 && !batch.rows.is_empty());
        self.is_stored = batch.rows.len() > self.division.rows;
        if !self.is_stored {
            let stages = [Stage::Forward(0), Stage::Backward(1)];
            return self.walk((weights, batch), stages, None, poll, |_, _| {});
        }
        let mut stored = std::mem::take(&mut self.stored);
        for array in stored.len()..weights.len() {
            stored.push(Aligned::zeroed(self.network.array_len(array))?);
        }
        let mut gradient: SmallVec<[_; 16]> =
            stored.iter_mut().map(|array| Some((&mut **array, false))).collect();
        let loss = self.gradient(weights, batch, &mut gradient, None, poll);
        drop(gradient);
        self.stored = stored;
        loss
    }
}
