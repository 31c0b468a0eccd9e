// Make it compile. The marks are listed student by student, but the bonus points are listed exam by exam.

use slotgrad::prelude::*;

axes!(Student, Exam);

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let marks = g.constant((Student.of(2), Exam.of(2)), &[9f32, 8.0, 6.0, 2.0]);
    let bonus = g.constant((Exam.of(2), Student.of(2)), &[0f32, 3.0, 0.0, 0.0]);
    let total = (marks + bonus).output();
    let mut session = Session::inference(g.build()?).build()?;
    assert_eq!(*session.predict(&Feed::new(), total)?, [9.0, 8.0, 9.0, 2.0]);
    Ok(())
}
