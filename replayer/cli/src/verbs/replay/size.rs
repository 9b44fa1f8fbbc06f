//! The options that change how many ranks a replay has, and how large its messages are.

use commtrace_engine::replay::{MissingRanks, Size};
use commtrace_schemas::MAX_RANKS;
use commtrace_transform::rescale::{DataParallel, Keep};

#[derive(clap::Args)]
#[command(next_help_heading = "Size")]
#[group(id = "size")]
pub struct Args {
    /// How many ranks to run. If that is not the trace's number, its data-parallel groups grow or shrink
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    ranks: Option<u32>,
    /// One of the groups that are to grow or shrink, by id or description, or `none` [default: as the trace suggests]
    #[arg(long, value_name = "GROUP", requires = "ranks", value_parser = data_parallel)]
    data_parallel: Option<DataParallel>,
    /// A group that is not to grow or shrink, by id or description
    #[arg(long, value_name = "GROUP", requires = "ranks", value_delimiter = ',')]
    keep_shape: Vec<String>,
    /// What an all_gather, reduce_scatter, all_to_all, gather or scatter keeps then [default: as the trace suggests]
    #[arg(long, value_enum, requires = "ranks", ignore_case = true)]
    keep_size: Option<KeepChoice>,
    /// What to do about ranks of which the trace holds nothing [default: copy, unless the job hung or died]
    #[arg(long, value_enum, ignore_case = true)]
    missing_ranks: Option<MissingRanks>,
    /// Multiply the size of every message: 0.1, 1/16 or 25%
    #[arg(long, value_name = "FACTOR", value_parser = factor)]
    scale_sizes: Option<f64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum KeepChoice {
    /// The sum of the ranks' parts, as for a sharded tensor
    Total,
    /// Each rank's part
    Share,
}

fn data_parallel(text: &str) -> Result<DataParallel, &'static str> {
    match text.trim() {
        "" => Err("needed a group's id or description, such as 1 or mesh_dp, or `none`"),
        none if none.eq_ignore_ascii_case("none") => Ok(DataParallel::None),
        group => Ok(DataParallel::Group(group.to_owned())),
    }
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let (above, below) =
        text.trim().strip_suffix('%').map(|it| (it, "100")).or(text.split_once('/')).unwrap_or((text, "1"));
    let [above, below] = [above, below].map(|it| it.trim().parse::<f64>().ok());
    let factor = above.zip(below).map(|(above, below)| above / below).filter(|&it| it > 0.0 && it <= 1e6);
    factor.ok_or("needed a factor above 0 and up to a million, such as 0.1, 1/16 or 25%")
}

impl Args {
    pub fn request(&self) -> Size {
        let keep_size =
            self.keep_size.map(|it| if matches!(it, KeepChoice::Total) { Keep::Total } else { Keep::Share });
        let (data_parallel, keep_shape) = (self.data_parallel.clone(), self.keep_shape.clone());
        let &Self { ranks, missing_ranks, scale_sizes, .. } = self;
        Size { ranks, data_parallel, keep_shape, keep_size, missing_ranks, scale_sizes }
    }
}
