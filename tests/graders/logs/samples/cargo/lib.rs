/// ```
/// assert!(true);
/// ```
pub fn documented() {}

#[cfg(test)]
mod tests {
    use std::io::Write;

    #[test]
    fn passes() {}
    #[test]
    fn fails() { panic!("wrong") }
    #[test]
    #[ignore = "later"]
    fn skips() {}
    #[test]
    #[should_panic]
    fn panics() { panic!() }
    #[test]
    fn prints() { std::io::stdout().write_all(b"noise\n").unwrap() }
}
