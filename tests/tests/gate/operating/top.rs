//! `dbweir top` names the culprit.

use anyhow::Result;
use lab::{Lab, client::Pool, terminal::Terminal};

use crate::support::{ms, storm};

#[test]
fn it_shows_the_storms_address_and_real_backends() -> Result<()> {
    let mut lab = Lab::start()?;
    let mut pooled = lab.guest()?;
    let gate = lab.gate()?;
    // Unlike the storm's backends, these live long enough to be looked up.
    let _pool = lab.as_guest(&mut pooled, |lab| Pool::looping(lab, 4, lab.cpu_query(ms(20))))?;
    let backends = lab.ask(
        "SELECT pid FROM pg_stat_activity WHERE client_addr IS NOT NULL AND pid <> pg_backend_pid()",
    )?;
    assert_eq!(backends.len(), 4);
    let _storm = storm(&lab, &gate)?;

    let mut top = Terminal::open(&lab, &gate.command("top")?)?;
    let culprit = lab.client_address().to_string();
    top.wait_until("the charts and the storm's address are shown", |screen| {
        let screen = screen.to_lowercase();
        ["limit", "sojourn", "scheduler", "shed", &culprit].iter().all(|it| screen.contains(it))
    })?;
    top.wait_until("a backend is shown", |screen| {
        let mut words = screen.split(|c: char| c.is_whitespace() || c == '│');
        words.any(|word| backends.iter().any(|pid| pid == word))
    })?;

    assert!(top.screen().alternate_screen());
    top.press('q')?;
    top.process.finish()?;
    let screen = top.screen();
    assert!(!screen.alternate_screen() && !screen.hide_cursor(), "the terminal is not restored");
    Ok(())
}
