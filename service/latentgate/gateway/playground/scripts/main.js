import "./chat.js";
import "./image.js";
import { watch } from "./pools.js";

watch();
