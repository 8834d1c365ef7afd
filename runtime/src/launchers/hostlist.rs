//! Slurm's lists of hosts, such as `n[009-011,7],m5`.

/// Returns the first host of the list, or `None` if the first entry is malformed. The start of a range keeps its zero
/// padding, so `n[009-011]` gives `n009`.
pub fn first(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list.trim());
    loop {
        let (plain, tail) = rest.split_at(rest.find(['[', ']', ',']).unwrap_or(rest.len()));
        host += plain;
        let Some(tail) = tail.strip_prefix('[') else {
            return Some(host).filter(|host| !host.is_empty() && !tail.starts_with(']'));
        };
        let ranges;
        (ranges, rest) = tail.split_once(']')?;
        let mut ends = ranges.split([',', '-']);
        if ends.clone().any(|end| end.parse::<u64>().is_err()) {
            return None;
        }
        host += ends.next()?;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_host_is_found_in_any_list() {
        let good =
            [("n[009-011,7],m5", "n009"), ("b04-[09-10]", "b04-09"), ("r[1-2]b[0-1]", "r1b0"), ("a,b[1-2]", "a")];
        good.iter().for_each(|(list, host)| assert_eq!(super::first(list).as_deref(), Some(*host)));
        ["n[1-2", "n1]", "n[]", "n[a-b]", ",a"].iter().for_each(|list| assert_eq!(super::first(list), None, "{list}"));
    }
}
