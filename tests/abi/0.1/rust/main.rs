//! Written against version 0.1, and never edited: it must build and run with every later library.
//! Its argument is an empty directory.

mod in_memory;
mod on_disk;
mod shapes;
mod signatures;
mod traits;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let scratch = std::path::PathBuf::from(std::env::args_os().nth(1).ok_or("name a directory")?);
    shapes::constants();
    in_memory::pool()?;
    in_memory::log()?;
    in_memory::tracker()?;
    in_memory::prepared()?;
    let parts: [fn(&std::path::Path) -> rescind::store::Result<()>; 6] = [
        on_disk::files,
        on_disk::errors,
        on_disk::pages,
        on_disk::two_phase,
        on_disk::tasks,
        on_disk::stepping,
    ];
    for (number, part) in parts.into_iter().enumerate() {
        let root = scratch.join(number.to_string());
        std::fs::create_dir(&root)?;
        part(&root)?;
    }
    Ok(())
}
