// Make it compile, without a change to the function's first line. It should give each student's mean mark.

use slotgrad::prelude::*;

axes!(Student, Exam);

fn per_student(marks: Tensor<(Student, Exam)>) -> Tensor<(Student,)> {
    marks.mean(Student)
}

fn main() -> Result<()> {
    let g = GraphBuilder::new();
    let means = per_student(g.constant((Student.of(2), Exam.of(2)), &[9f32, 7.0, 6.0, 2.0])).output();
    let mut session = Session::inference(g.build()?).build()?;
    assert_eq!(*session.predict(&Feed::new(), means)?, [8.0, 4.0]);
    Ok(())
}
