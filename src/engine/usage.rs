//! What follows for a static model's weights and states from the way in which its nodes use them.

use super::model::Model;
use super::rows::Rows;
use crate::Optimization;
use crate::graph::SourceKind;

impl Model {
    /// Finds the tables whose gradients go by rows, the steady sources, and the states that are only appended to.
    pub(super) fn mark_usage(&mut self) {
        let (passes, engine) = (&mut self.passes, &mut self.engine);
        let (graph, settings, predicts) = (&*passes.graph.0, &engine.executor.settings, !passes.has_backward());
        let mut uses = vec![Vec::new(); graph.values.len()];
        graph.nodes.iter().for_each(|node| node.operands().for_each(|value| uses[value].push(node)));
        let is_on_host = settings.devices.iter().all(|device| device.accelerator().is_none());
        // Ranks that share a batch send whole gradients, and so does a gradient that is taken inside the model.
        let may_go_by_rows = is_on_host
            && settings.mesh.data.count() == 1
            && self.pipeline.is_none()
            && settings.optimizations.contains(&Optimization::Pruning)
            && !passes.transient_gradients
            && graph.nodes.iter().all(|node| node.construct().is_none());
        (passes.by_rows, passes.steady) = (Vec::new(), Vec::new());
        for (index, (source, own)) in graph.sources.iter().zip(engine.executor.parameters.iter_mut()).enumerate() {
            let (uses, is_trained) = (&uses[source.value], passes.differentiated[index]);
            let is_output = || graph.outputs.iter().any(|(_, value)| *value == source.value);
            let optimizers = engine.optimizers.as_ref().filter(|_| may_go_by_rows && is_trained);
            let rows = optimizers.and_then(|_| Rows::of(graph, index, uses));
            own.rows = rows.filter(|_| {
                optimizers.is_some_and(|all| all.of(&own.name, &own.tensor.sizes()).updates_rows()) && !is_output()
            });
            passes.by_rows.push(own.rows.is_some());
            passes.steady.push(match (&source.kind, &uses[..]) {
                (SourceKind::Weight(_), _) => !is_trained,
                (SourceKind::State(_), [only]) => {
                    only.statistics().any(|value| value == source.value) && (predicts || passes.frozen[index])
                }
                _ => false,
            });
            let has_kernel = |operator| settings.devices.iter().all(|device| device.processor().has_kernel(operator));
            own.state.is_appended =
                predicts && uses.iter().all(|node| node.operator.0.only_appends() && has_kernel(&node.operator));
        }
    }
}
