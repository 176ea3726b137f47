//! How much more memory the process may use.

use std::path::Path;

/// The bytes left under the machine's, the container's and the process's own limits. Limits that
/// the system does not tell of count as none.
pub(super) fn headroom() -> u64 {
    // The ranks that a launcher starts on this machine each read their own copy at the same time.
    let ranks = std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|text| text.parse().ok());
    let shared = machine().into_iter().chain(containers(Path::new("/"))).min();
    let share = shared.map(|bytes| bytes / ranks.unwrap_or(1_u64).max(1));
    share.into_iter().chain(process()).min().unwrap_or(u64::MAX)
}

/// The number after `label` at the start of one of the file's lines.
fn number_in(file: &Path, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

#[cfg(target_os = "macos")]
fn machine() -> Option<u64> {
    // SAFETY: the calls touch no memory.
    let bytes = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
    bytes.try_into().ok()
}

#[cfg(not(target_os = "macos"))]
fn machine() -> Option<u64> {
    number_in(Path::new("/proc/meminfo"), "MemAvailable:").map(|kilobytes| kilobytes << 10)
}

fn process() -> impl Iterator<Item = u64> {
    [("Max data size", "VmData:"), ("Max address space", "VmSize:")].into_iter().filter_map(
        |(limit, used)| {
            let limit = number_in(Path::new("/proc/self/limits"), limit)?;
            Some(limit.saturating_sub(number_in(Path::new("/proc/self/status"), used)? << 10))
        },
    )
}

/// What is left in the process's control group and each one above it. Cached files do not count as
/// used, since the system drops them when it must.
fn containers(root: &Path) -> Vec<u64> {
    let groups = std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut left = Vec::new();
    for line in groups.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let (mount, limits, uses): (_, &[_], _) = match controllers {
            "" => ("sys/fs/cgroup", &["memory.max", "memory.high"], ["anon ", "shmem "]),
            "memory" => {
                ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"], ["total_rss ", "total_shmem "])
            }
            _ => continue,
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(group);
            let used = |label: &&str| number_in(&folder.join("memory.stat"), label);
            let limits = limits.iter().filter_map(|name| number_in(&folder.join(name), ""));
            left.extend(
                limits.map(|limit| limit.saturating_sub(uses.iter().filter_map(used).sum())),
            );
        }
    }
    left
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left_with(files: &[(&str, &str)]) -> Vec<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        containers(root.path())
    }

    #[test]
    fn a_limit_on_a_group_above_ours_counts() {
        let left = left_with(&[
            ("proc/self/cgroup", "0::/pod/box\n"),
            ("sys/fs/cgroup/pod/box/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 100\nfile 800\nanon_thp 50\nshmem 20\n"),
        ]);
        assert_eq!(left, [880]);
    }

    #[test]
    fn a_version_1_container_sees_its_group_at_the_root() {
        let left = left_with(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 100\n"),
        ]);
        assert_eq!(left, [400]);
    }
}
